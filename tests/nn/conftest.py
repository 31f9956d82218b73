import pytest
import torch


@pytest.fixture(autouse=True)
def _seeded_single_thread():
    """Seed torch and use one thread: the tensors are small, and extra threads stall on a busy machine."""
    thread_count = torch.get_num_threads()
    torch.set_num_threads(1)
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(0)
        yield
    torch.set_num_threads(thread_count)
