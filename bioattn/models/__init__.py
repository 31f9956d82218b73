"""Load frozen networks, discover their sites, and execute them."""
