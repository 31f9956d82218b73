"""Device selection and memory limits, tested on a fake GPU."""

import numpy as np
import pytest
import torch
import zoo
from device import CHECK_NAMES, DeviceChecks
from fake_device import clear_device_caches, use_fake_device

import bioattn
from bioattn import InputError
from bioattn._core import devices
from bioattn._core.devices import CPU, find_device
from bioattn._core.precision import enforce_strict_arithmetic
from bioattn.models.engine.graph_executor import GraphExecutor


@pytest.fixture
def cuda(empty_cache):
    with use_fake_device("cuda") as fake_device:
        yield fake_device


@pytest.mark.parametrize(
    "operation", [lambda x: x + torch.ones(2), lambda x: x.numpy(), lambda x: torch.ones(2)[x.long()]]
)
def test_fake_device_rejects_operations_that_fail_on_gpu(cuda, operation):
    x = torch.ones(2).to(find_device(None)) * 1
    assert (x.device, x.cpu().device, x.cpu().numpy().sum()) == (cuda.device, CPU, 2)
    with pytest.raises(RuntimeError, match="cuda:0"):
        operation(x)


@pytest.mark.slow
@pytest.mark.parametrize("check", CHECK_NAMES)
def test_device_checks_pass_on_fake_device(check, empty_cache):
    with use_fake_device("mps") as fake_device:  # stricter than cuda
        getattr(DeviceChecks("mps", small=True), check)()
    assert not fake_device.errors


def test_find_device_skips_broken_gpu(monkeypatch, capsys):
    def fail_on_gpu(device, original=devices._compute_test_gradient):
        if device != CPU:
            raise RuntimeError("CUDA error: no kernel image is available\nMore advice")
        return original(device)

    monkeypatch.setattr(devices, "_list_gpus", lambda: [torch.device("cuda:0")])
    monkeypatch.setattr(devices, "_compute_test_gradient", fail_on_gpu)
    clear_device_caches()
    try:
        assert find_device(None) == find_device(None) == CPU
        cause = "cuda:0 fails a trial pass (CUDA error: no kernel image is available)"
        assert capsys.readouterr().out == f"Running on cpu, since {cause}.\n"
        with pytest.raises(InputError, match=r'no kernel image.*give device="cpu"'):
            find_device("cuda")
        monkeypatch.setattr(devices, "_compute_test_gradient", lambda device: torch.ones(2) * (device == CPU))
        with pytest.raises(InputError, match="wrong numbers"):
            find_device("cuda")
    finally:
        clear_device_caches()


@pytest.mark.parametrize(
    ("is_built", "message"), [(False, "without CUDA.*pytorch.org"), (True, "the driver")]
)
def test_find_device_explains_missing_cuda(is_built, message, monkeypatch):
    monkeypatch.setattr(devices, "_list_gpus", list)
    monkeypatch.setattr(torch.backends.cuda, "is_built", lambda: is_built)
    with pytest.raises(InputError, match=message):
        find_device("cuda:1")


def test_find_device_reports_cpu_build_beside_nvidia_driver(monkeypatch, capsys):
    monkeypatch.setattr(devices, "_list_gpus", list)
    monkeypatch.setattr(torch.backends.cuda, "is_built", lambda: False)
    monkeypatch.setattr("shutil.which", lambda command: command)
    assert devices._select_default_device.__wrapped__() == CPU
    assert "built without CUDA" in capsys.readouterr().out


@pytest.mark.parametrize("operation", ["conv", "rnn", "matmul"])
def test_strict_arithmetic_overrides_mkldnn_precision(operation):
    backend = getattr(torch.backends.mkldnn, operation)
    original, backend.fp32_precision = backend.fp32_precision, "bf16"
    try:
        with enforce_strict_arithmetic():
            assert backend.fp32_precision == "ieee"
        assert backend.fp32_precision == "bf16"
    finally:
        backend.fp32_precision = original


def test_batch_size_fits_free_memory_and_shrinks_on_out_of_memory(cuda, pictures):
    item_bytes = 4 * 32 * 15 * 15  # in the widest layer
    cuda.free_bytes = 16 * 40 * item_bytes
    gpu_observer, cpu_observer = (
        bioattn.Observer(
            zoo.residual(), pictures, "gradient", fit_items=4, device=device, precision="float32"
        )
        for device in ("cuda", "cpu")
    )
    assert isinstance(gpu_observer.network, GraphExecutor)
    assert gpu_observer.network.batch_size == 40

    cuda.max_tensor_bytes = 6 * item_bytes
    actual, expected = (
        observer.respond(observer.trials(24, "a"), None, 1, 0.5)["score"]
        for observer in (gpu_observer, cpu_observer)
    )
    np.testing.assert_allclose(actual, expected, atol=1e-3)
    assert gpu_observer.network.batch_size < 7
    assert not cuda.errors

    for attention, max_bytes in (("learned", 6 * item_bytes), ("tuning", item_bytes)):
        cuda.max_tensor_bytes = max_bytes
        with pytest.raises(InputError, match=r'GPU is out of memory.*device="cpu"'):
            gpu_observer.using(attention).respond(gpu_observer.trials(4, "b"), None, 1, 0.5)


def test_sweep_continues_in_smaller_batches_on_out_of_memory(cuda, sweep, monkeypatch):
    monkeypatch.setattr("bioattn.experiments.sweep.runtime_estimate.measure_throughput", lambda *_: 1e9)
    options = {"model": "zoo:residual", "task": "detection", "categories": "a", "trials": 40, "layers": 1}
    expected = sweep(**options, device="cpu")["detection"]
    cuda.max_tensor_bytes = 8 * 4 * 32 * 15 * 15
    actual = sweep(**options)["detection"]
    assert (actual.attrs["device"], cuda.errors) == ("cuda", [])
    np.testing.assert_allclose(actual["score"], expected["score"], atol=1e-2)
