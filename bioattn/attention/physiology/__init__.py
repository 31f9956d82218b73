"""Virtual physiology: record a network's activity and tuning, with and without attention."""
