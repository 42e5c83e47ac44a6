"""What goes wrong only on a GPU. Each function with an underscore runs in a process that has the stub."""

import re
import shutil
import sysconfig
import time
from dataclasses import dataclass

import pytest
import torch
import torch.nn.functional as F
from support.gpu import call_on_stub, on_stub
from support.processes import ROOT, run_probed
from torch.testing import assert_close
from torch.utils._python_dispatch import TorchDispatchMode

from ssl_models.core.console import showing_messages
from ssl_models.core.errors import UserError, is_out_of_memory
from ssl_models.core.settings.training import RunConfig
from ssl_models.data.loading.batches import Batch
from ssl_models.data.loading.device_jpeg import decode_on
from ssl_models.data.loading.gpu_transfer import send_to_gpu
from ssl_models.data.loading.loader import load_batches
from ssl_models.evaluation.passes import evaluating
from ssl_models.evaluation.pictures import tiles
from ssl_models.methods.distill.gradients import GradientHistograms, _cell_means
from ssl_models.methods.multitask.network import attention
from ssl_models.methods.tca.encoders import create_encoder
from ssl_models.methods.tca.loss import ContrastiveLoss
from ssl_models.methods.tca.model import Tca
from ssl_models.methods.tca.spec import EncoderSpec
from ssl_models.nn.batch_norm import share_batch_norm
from ssl_models.training.machine import hardware, installation
from ssl_models.training.machine.compiling import keep_collectives_whole_and_in_order, set_options_for_speed
from ssl_models.video.features.packing import Packed

OLDER_BUILD = "pip install --force-reinstall torch==2.14"


def _order_collectives():
    from torch._inductor.utils import run_and_get_code
    from torch.testing._internal.distributed.fake_pg import FakeStore

    def videos(count):
        slots, places = torch.zeros(64, 300, device="cuda"), torch.zeros(count, device="cuda").long()
        packed = Packed(torch.zeros(count, 1024, device="cuda"), slots.long(), slots.bool(), places)
        for tensor in (packed.frames, packed.places):
            torch._dynamo.maybe_mark_dynamic(tensor, 0)
        return packed

    torch.distributed.init_process_group("fake", rank=0, world_size=8, store=FakeStore())
    spec = EncoderSpec(encoder="nextvlad", frame_width=1024, clusters=64, groups=8, expansion=2, output_width=1024)
    model = Tca(create_encoder(spec), ContrastiveLoss(name="infonce", temperature=1), 4096, 0.9)
    share_batch_norm(model, 8)
    set_options_for_speed()
    keep_collectives_whole_and_in_order()
    labels = torch.zeros(64, device="cuda")
    with torch.autocast("cuda", torch.bfloat16):
        compiled = torch.compile(model.cuda(), dynamic=False)
        _, (code, *_) = run_and_get_code(compiled, videos(5000), videos(6500), labels.long(), labels.bool())
    comments = re.findall(r"Source Nodes: (.*), Original ATen.*\n.* = torch\.ops\.ssl_models\.all_stack", code)
    order = [int(re.findall(r"all_stack_default_?(\d*)", comment)[-1] or 0) for comment in comments]
    assert order == list(range(8)), order
    assert not torch._dynamo.utils.counters["inductor"]["fxgraph_cache_bypass"]


@pytest.mark.slow
@pytest.mark.stub
@pytest.mark.compiled
def test_inductor_keeps_collectives_in_the_programs_order_at_sizes_where_it_would_swap_them():
    call_on_stub(_order_collectives, "--mode raw").succeeded()


def _decode_beside_queued_kernels():
    from stub_gpu import runtime

    files, device, calls = [torch.zeros(100, dtype=torch.uint8)], torch.device("cuda", 0), []
    decode_on(files, device)
    in_use = torch.empty(3, 375, 500, dtype=torch.uint8, device=device).add_(1).data_ptr()  # Freed, but still queued.
    runtime.listen(lambda *call: calls.append(call))
    images = decode_on(files, device)
    (written,) = (address for name, _, address in calls if name == "nvjpegDecodeBatched")
    assert written == images[0].data_ptr() != in_use
    on_training_stream = [name for name, stream, _ in calls if not stream]
    assert on_training_stream == ["cudaStreamWaitEvent"], calls
    del images
    assert calls[-1][:2] == ("cudaEventRecord", 0)  # The allocator waits for this before it reuses their memory.


@pytest.mark.stub
def test_nvjpeg_writes_to_no_memory_that_the_training_stream_still_uses_and_waits_for_none_of_its_work():
    call_on_stub(_decode_beside_queued_kernels, "--mode raw").succeeded()


def short_run(train_tca, folder, stub, **options):
    return on_stub("train_tca", train_tca.flags(folder, "--max-steps 1"), stub, **options)


@pytest.mark.stub
@pytest.mark.parametrize(
    ("stub", "environment", "words"),
    [
        ("--card t4 --precision bf16 --compile default", {}, ["only emulates", "single_gpu_fp16.yaml"]),
        ("--card v100", {}, ["compute capability is 7.0", OLDER_BUILD, "cu126"]),
        ("--compile default", {"PATH": "/nowhere"}, ["gcc", "apt-get install build-essential", "--dynamo_backend no"]),
    ],
    ids=["bf16 on a T4", "V100", "no compiler"],
)
def test_what_a_machine_cannot_do_is_refused_with_its_fix(train_tca, tmp_path, stub, environment, words):
    short_run(train_tca, tmp_path, f"--mode raw {stub}", environment=environment).refused(*words)


@pytest.mark.stub
def test_a_driver_that_is_too_old_is_named(train_tca, store, tmp_path):
    trained = short_run(train_tca, tmp_path / "run", "--old-driver")
    flags = ["--data", shutil.copytree(store, tmp_path / "store"), "--query", "g00/v000.mp4"]
    trained.refused("driver is too old", OLDER_BUILD, "cu126", "--cpu")
    searched = on_stub("search_videos", flags, "--old-driver").succeeded()
    assert all(x in searched.output for x in ("runs on the CPU", "driver is too old", OLDER_BUILD, "cu126"))
    short_run(train_tca, tmp_path / "run", "--old-driver", environment={"ACCELERATE_USE_CPU": "true"}).succeeded()


def test_only_a_gpu_that_is_there_and_not_hidden_is_warned_of(monkeypatch, caplog):
    monkeypatch.setattr(torch.version, "cuda", None)
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    for gpus, visible, warns in ((0, "0", False), (1, "", False), (1, "0", True)):
        monkeypatch.setattr(torch.cuda, "_raw_device_count_nvml", lambda gpus=gpus: gpus)
        monkeypatch.setenv("CUDA_VISIBLE_DEVICES", visible)
        assert not installation.has_usable_gpu()
        assert ("built without CUDA" in caplog.text) == warns


def test_missing_headers_and_a_missing_compiler_for_the_cpu_are_named(monkeypatch, tmp_path):
    installation.require_compiler(torch.device("cpu"))
    monkeypatch.setattr(sysconfig, "get_config_var", lambda _: tmp_path)
    monkeypatch.setattr(sysconfig, "get_path", lambda _: tmp_path)
    monkeypatch.setattr(sysconfig, "get_python_version", lambda: "3.12")
    with pytest.raises(UserError, match=r"headers.*python3\.12-dev"):
        installation.require_compiler(torch.device("cpu"))
    monkeypatch.setenv("CXX", "no-such-compiler")
    with pytest.raises(UserError, match=r"no-such-compiler.*build-essential"):
        installation.require_compiler(torch.device("cpu"))


@pytest.mark.gpu(in_process=True)
@pytest.mark.parametrize(
    ("encoder", "asked"),
    [("lstm", "bfloat16"), ("gru", "bfloat16"), ("gru", "float16")],
)
def test_an_rnn_runs_in_fp16_only_when_that_was_asked_for(encoder, asked):
    network = create_encoder(EncoderSpec(encoder=encoder, frame_width=8, layers=1, output_width=8)).cuda()
    found = []  # cuDNN's RNN takes fp16 under any autocast.
    network.rnn.register_forward_pre_hook(lambda *_: found.append(torch.is_autocast_enabled("cuda")))
    with torch.autocast("cuda", getattr(torch, asked)):
        network(torch.randn(2, 3, 8, device="cuda"), torch.tensor([3, 2]))
    assert found == [asked == "float16"]


def _announce(exact):
    with showing_messages():
        hardware.announce(hardware.make_accelerator(RunConfig(), exact))
    assert (torch.backends.cuda.matmul.allow_tf32, torch.backends.cudnn.allow_tf32) == (False, not exact)
    assert torch.backends.cudnn.benchmark == (not exact)
    with evaluating(torch.nn.Identity()):
        assert not torch.backends.cudnn.benchmark
    assert torch.backends.cudnn.benchmark == (not exact)


def _advise_a_p100():
    torch.cuda.get_device_capability = lambda *_: (6, 0)
    torch.cuda.get_arch_list = lambda: ["sm_60"]
    with showing_messages():
        accelerator = hardware.make_accelerator(RunConfig())
        hardware.announce(accelerator)
    assert "--mixed_precision fp16 --dynamo_backend no" in hardware._fastest_launch(accelerator, 2)
    with pytest.raises(UserError, match=r"compute capability 7.*--dynamo_backend no"):
        installation.require_compiler(accelerator.device)


@pytest.mark.stub
def test_a_gpu_that_triton_cannot_serve_is_not_told_to_compile():
    output = call_on_stub(_advise_a_p100, "--mode raw --card t4").succeeded().output
    assert ("fp16, not compiled" in output, "Compiled training" in output) == (True, False)


def _pass_after_pass():
    reserved = []
    for _ in range(8):
        batches = [Numbered(values=torch.empty(2**20, dtype=torch.int32))]
        list(send_to_gpu(iter(batches), torch.device("cuda"), ahead=False))
        reserved.append(torch.cuda.memory_reserved())
    assert reserved[-1] == reserved[0]


@pytest.mark.stub
def test_reserved_memory_does_not_grow_with_the_passes():
    call_on_stub(_pass_after_pass, "--mode raw").succeeded()


def _pool_as_on_apples_gpu():
    def pool(images, size):
        assert images.device.type == "cpu", "Apple's GPU pools only by a whole factor"
        return usual(images, size)

    usual, images = F.adaptive_avg_pool2d, torch.rand(2, 3, 130, 130)
    F.adaptive_avg_pool2d = pool
    assert_close(tiles(images.cuda()), usual(images, 128))
    assert_close(GradientHistograms().cuda()(images.cuda()).cpu(), GradientHistograms()(images))
    assert_close(_cell_means(_cell_means(images, -1), -2), usual(images, 4))


@pytest.mark.stub
def test_nothing_is_pooled_on_the_device_by_a_factor_that_is_not_whole():
    call_on_stub(_pool_as_on_apples_gpu).succeeded()


@pytest.mark.stub
@pytest.mark.parametrize(("exact", "printed"), [(True, "float32, compiled"), (False, "float32 with TF32 in cuDNN")])
def test_a_compiled_float32_job_has_the_precision_that_it_prints(exact, printed):
    assert (
        printed
        in call_on_stub(_announce, "--mode raw --precision no --compile default", exact=exact).succeeded().output
    )


@pytest.mark.parametrize(
    "message",
    [
        "CUDA error: CUBLAS_STATUS_ALLOC_FAILED when calling `cublasCreate(handle)`",
        "CUDA error: CUBLAS_STATUS_NOT_INITIALIZED when calling `cublasCreate(handle)`",
        "cuDNN error: CUDNN_STATUS_INTERNAL_ERROR_DEVICE_ALLOCATION_FAILED",
        "cusolver error: CUSOLVER_STATUS_ALLOC_FAILED, when calling `cusolverDnCreate(handle)`",
        "FIND was unable to find an engine to execute this computation",
        "Unable to find a valid cuDNN algorithm to run convolution",
    ],
)
def test_a_library_that_cannot_allocate_is_out_of_memory(message):
    assert is_out_of_memory(RuntimeError(message))
    assert not is_out_of_memory(RuntimeError("cuDNN error: CUDNN_STATUS_BAD_PARAM"))


def test_a_library_that_cannot_allocate_gets_a_second_try(train_tca, tmp_path):
    failed = train_tca(tmp_path, fail=[1, "CUDA error: CUBLAS_STATUS_ALLOC_FAILED when calling `cublasCreate(handle)`"])
    assert "Starting again with --max-batch-per-device 4" in failed.output


def _attend_to_a_large_image():
    layer = attention.WindowAttention(96, 3, 7, 56, shifted=True, dropout=0, attention_dropout=0).cuda()
    with torch.autocast("cuda", torch.bfloat16):
        layer(torch.zeros(1, 1050, 1050, 96, device="cuda"), None).sum().backward()  # 22,500 windows of 3 heads.


@pytest.mark.stub
def test_attention_runs_with_more_windows_than_a_grid_has_rows():
    call_on_stub(_attend_to_a_large_image, "--mode raw").succeeded()


def test_attention_in_groups_of_heads_changes_nothing(monkeypatch):
    layer = attention.WindowAttention(8, 2, 4, 16, shifted=True, dropout=0, attention_dropout=0)
    x, prompts = torch.randn(2, 9, 13, 8), torch.randn(2, 3, 8)
    whole = layer(x, prompts)
    monkeypatch.setattr(attention, "_MOST_HEADS", 5)
    assert_close(layer(x, prompts), whole)


@dataclass(frozen=True, kw_only=True)
class Numbered(Batch):
    values: torch.Tensor


class Large:
    def __getitem__(self, number):
        return Numbered(values=torch.arange(9 * 2**20, dtype=torch.int32).add_(number).view(9, -1))


@pytest.mark.gpu(in_process=True)
def test_pinned_memory_does_not_grow_with_the_workers_and_batches_arrive_whole():
    before = torch.cuda.host_memory_stats().get("allocated_bytes.current", 0)
    for number, batch in enumerate(load_batches(Large(), range(8), 3, torch.device("cuda", 0))):
        time.sleep(0.5 * (not number))  # The workers read as far ahead as they may.
        assert batch.values.is_cuda
        assert torch.equal(batch.values.cpu(), Large()[number].values)
    assert number == 7
    assert torch.cuda.host_memory_stats()["allocated_bytes.current"] - before <= 3 * batch.values.nbytes


class Devices(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.seen = set()

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        if (name := op.overloadpacket.__name__) in ("topk", "_linalg_svd"):
            self.seen.add((name, args[0].device.type))
        return op(*args, **(kwargs or {}))


def _train_and_watch(arguments):
    with Devices() as devices:
        run_probed(arguments)
    assert devices.seen == {("topk", "cuda"), ("_linalg_svd", "cuda")}, devices.seen


@pytest.mark.stub
@pytest.mark.pretraining
def test_neighbours_and_rank_are_computed_on_the_device(train, tmp_path):
    script = ROOT / "scripts" / f"{train.method.script}.py"
    arguments = list(map(str, [script, *train.flags(tmp_path, "--max-steps 1 --eval-samples 4")]))
    call_on_stub(_train_and_watch, arguments=arguments).succeeded()
