"""Each figure of a message is used as printed, and its advice fits its kind and its framework.

The messages have the compiler's wording, and figures of our own.
"""

import gzip
import json

import pytest

import tpumem
from tpumem.model import GiB, MiB

HEADLINE = (
    "Ran out of memory in memory space hbm. Used {} of {} hbm. Exceeded hbm capacity by {}.\n"
)
TOTALS = """Total hbm usage >= 18.52G:
    reserved        530.00M
    program           4.00G
    arguments        14.00G

Output size 14.00G; shares 0B with arguments.

Program hbm requirement 4.00G:
    HLO temp          4.00G (100.0% utilization: Unpadded (3.50G) Padded (3.50G), 12.5% fragmentation (512.00M))
"""  # noqa: E501
GPU = """Out of memory while trying to allocate {wanted} bytes.
BufferAssignment OOM Debugging.
BufferAssignment stats:
             parameter allocation: {arguments}
        maybe_live_out allocation: {arguments}
     preallocated temp allocation: {temporaries}
                 total allocation: {total}
Peak buffers:
"""
ALLOCATE = "Attempting to allocate {}. That was not possible. There are {} free."
SCOPED = (
    "Ran out of memory in memory space vmem while allocating on stack for %{}. Scoped allocation "
    "with size {}M and limit 16.00M exceeded scoped vmem limit by 1.00M."
)
KERNEL = 'scan.2 = f32[8,128]{1,0} custom-call(%x), custom_call_target="tpu_custom_call"'


def entry(size, shape, scope="", label="fusion.1 = fusion(a.1)", kind="HLO temp", file=""):
    source = f' source_file="{file}" source_line=31' if file else ""
    return (
        f'1. Size: {size}\nOperator: op_name="{scope}"{source}\nShape: {shape}\n'
        f"XLA label: {label}\nAllocation type: {kind}\n==========================\n"
    )


def said(text):
    return str(tpumem.diagnose(tpumem.load(text)))


def kinds(text):
    return [remedy.kind for remedy in tpumem.diagnose(tpumem.load(text)).remedies]


@pytest.mark.parametrize(
    ("text", "peak", "capacity"),
    [
        (
            "Aborting compilation early because it's unlikely to have enough device memory. "
            "Requires 1.25T, has 30.50G available.",
            1280 * GiB,
            30.5 * GiB,
        ),
        (
            "TPU TensorCore Hbm usage: 20.00G, SparseCore Hbm usage 80.50G, exceeding available "
            "bytes: 95.50G",
            100.5 * GiB,
            95.5 * GiB,
        ),
        ("out of memory (Used 20.00G of 15.75G).", 20 * GiB, 15.75 * GiB),
        ("for HLO temporaries (40.00G) exceeds available HBM (31.25G)", 40 * GiB, 31.25 * GiB),
        (
            "Can't reduce memory use below 2.79GiB (3000000000 bytes) by rematerialization; only "
            "reduced to 8.38GiB (9000000000 bytes), down from 9.31GiB (10000000000 bytes)",
            9 * 10**9,
            3 * 10**9,
        ),
        (
            "The byte size of input/output arguments (70000000001) exceeds the base limit "
            "(60000000002). This indicates an error in the calculation!",
            70000000001,
            60000000002,
        ),
        (
            "Attempting to reserve 5.00G at the bottom of memory. That was not possible. There are "
            "3.00G free, 0B reserved, and 3.00G reservable.;\nHBM capacity 16.00G:\n"
            "Top-of-Memory reserved: 512.00M\nCurrently allocated: 12.50G\n"
            "Program requirement: 5.00G\nTotal hbm usage >= 18.00G:",
            18 * GiB,
            16 * GiB,
        ),
    ],
)
@pytest.mark.parametrize("lines", [0, 5000])
def test_the_need_and_the_limit_of_each_form(text, peak, capacity, lines):
    profile = tpumem.load("step 1 loss 2.5\n" * lines + text)
    assert (profile.peak_bytes, profile.capacity_bytes, profile.fits) == (peak, capacity, False)


def test_the_excess_is_the_printed_one_until_the_device_changes():
    profile = tpumem.load(HEADLINE.format("15.76G", "15.75G", "14.25M"))
    assert tpumem.diagnose(profile).over_bytes == 14.25 * MiB
    assert "14.25 MiB more than" in str(tpumem.diagnose(profile))
    assert profile.on("v3-8").over_bytes == pytest.approx(0.28 * GiB, rel=0.01)
    assert "out of memory by 2.50 GiB" in said("Exceeded hbm capacity by 2.50G.")


def test_arguments_that_dominate_are_the_cause():
    text = HEADLINE.format("18.00G", "15.48G", "2.52G") + TOTALS
    text += entry("1.00G", "f32[64,2048,2048]{2,1,0:T(8,128)}")
    parts = tpumem.diagnose(tpumem.load(text)).composition
    assert (parts.arguments, parts.temporaries, parts.unlisted) == (14 * GiB, 4 * GiB, 0)
    assert kinds(text) == ["reshard"]
    assert "14.00 GiB of arguments" in str(tpumem.breakdown(tpumem.load(text)))


def test_totals_without_a_headline_are_used():
    text = TOTALS.replace("Unpadded (3.50G)", "Unpadded (128.00M)").replace("14.00G", "0B")
    profile = tpumem.load(text.replace("18.52G", "4.52G"))
    assert dict(profile.figures)["program"] == 4 * GiB
    assert profile.peak_bytes == round(4.52 * GiB)
    (layout,) = tpumem.diagnose(profile).remedies
    assert (layout.kind, layout.estimated_saving_bytes) == ("layout", 3.375 * GiB)


def test_the_middle_of_a_message_gives_the_peak_and_invents_no_padding():
    text = TOTALS.partition("530.00M")[2].replace("Unpadded (3.50G)", "Unpadded (3.00G)")
    profile = tpumem.load(text + entry("1.00G", "f32[64,2048,2048]{2,1,0:T(8,128)}"))
    assert profile.peak_bytes == 18 * GiB
    assert tpumem.diagnose(profile).composition.padding == GiB / 2


def test_an_old_utilization_gives_the_padding():
    text = (
        "Total hbm usage >= 20.50G:\nHLO temp 20.00G (25.0% utilization, 0.0% fragmentation (0B))"
    )
    assert tpumem.diagnose(tpumem.load(text)).composition.padding == 15 * GiB


def test_the_end_of_a_list_keeps_its_numbers_and_gets_no_blame():
    text = (
        'Buffer 12:\nSize: 32.00MiB\nOperator: op_name="jit(f)/attention/exp" '
        'source_file="/usr/lib/python3.12/functools.py" source_line=3\nShape: f32[16,8,256,256]'
    )
    assert kinds(text) == []
    assert "buffer 12" in said(text) and "missing, with its largest buffers" in said(text)
    assert "functools" not in said(text)


def test_the_framework_may_show_only_in_a_log_s_prefix():
    prefix = "2022-01-05 10:00:00.5: E tensorflow/compiler/xla/xla_client/xla_util.cc:90] "
    assert tpumem.load(prefix + ALLOCATE.format("1.00G", "9.00M")).framework == "PyTorch/XLA"


def test_one_clause_about_padding_is_read():
    text = said("utilization: Unpadded (512.00M) Padded (8.00G)")
    assert "temporaries 8.00 GiB, padding 7.50 GiB" in text and "Most of the temp" in text


def test_a_listed_argument_is_not_taken_for_the_batch():
    text = GPU.format(wanted=2 * GiB, arguments="2.00GiB", temporaries="2.00GiB", total="4.00GiB")
    text += "Buffer 1:\nSize: 2.00GiB\nEntry Parameter Subshape: f32[512,256,4096]\n"
    text += "Buffer 2:\nSize: 2.00GiB\nXLA Label: fusion\nShape: f32[512,256,4096]\n"
    text += "Buffer 3:\nSize: 8.00MiB\nEntry Parameter Subshape: f32[512,4096]\n"
    assert "is the batch" not in said(text) and "unstack" not in kinds(text)


def test_tensorflow_s_own_allocator():
    profile = tpumem.load("OOM when allocating tensor with shape[8,8] by allocator GPU_0_bfc")
    assert (profile.device.name, profile.framework, profile.fits) == ("GPU", "TensorFlow", False)


def test_a_gpu_s_list_does_not_overrun_its_totals():
    text = GPU.format(wanted=6 * GiB, arguments="9.00GiB", temporaries="6.00GiB", total="15.00GiB")
    text += "Buffer 1:\nSize: 4.00GiB\nXLA Label: fusion\nShape: f32[4,16,4096,4096]\n" * 3
    profile = tpumem.load(text)
    found = tpumem.diagnose(profile)
    assert found.composition.parts == {"arguments": 9 * GiB, "temporaries": 6 * GiB}
    assert min(remedy.estimated_peak_bytes for remedy in found.remedies) == 9 * GiB
    assert tpumem.breakdown(profile).bytes == 15 * GiB
    assert "pallas" not in str(found) and "tpumem.profile" not in str(found)


def test_a_tiny_program_is_not_blamed():
    text = GPU.format(wanted=20 * MiB, arguments="20.00MiB", temporaries="0B", total="40.00MiB")
    text += "Buffer 1:\nSize: 20.00MiB\nXLA Label: fusion\nShape: f32[5,4,512,512]\n"
    assert kinds(text) == []
    assert "40.00 MiB is not the cause: the memory is held elsewhere" in said(text)


def test_a_first_axis_is_not_taken_for_the_batch():
    text = HEADLINE.format("20.00G", "15.48G", "4.52G")
    text += entry("12.00G", "f32[96,4096,8192]{2,1,0:T(8,128)}", "jit(f)/mul")
    assert kinds(text) == []
    assert "Nothing in the source says what its axes count" in said(text)


def test_a_scan_s_stack_gets_a_checkpoint_and_no_line_of_a_library():
    text = HEADLINE.format("20.00G", "15.48G", "4.52G") + entry(
        "6.00G",
        "bf16[48,4,4096,4096]{3,2,1,0:T(8,128)(2,1)}",
        "jit(f)/jvp(Decoder)/broadcast_in_dim",
        "broadcast.4 = broadcast(constant.9), dimensions={}",
        file="/env/lib/python3.12/site-packages/flax/core/axes_scan.py",
    )
    assert kinds(text) == ["checkpoint"]
    assert "48 trips" in said(text) and "in Decoder" in said(text)
    assert "axes_scan" not in said(text)


def test_padding_is_put_down_to_the_axis_that_has_it():
    text = entry("2.00G", "f32[4096,1,512,128]{0,1,3,2:T(2,128)}")
    (layout,) = tpumem.diagnose(tpumem.load(text)).remedies
    assert "pads axis 1 from 1 to 2. Drop axis 1." in layout.advice
    assert "last two" not in layout.advice


def test_advice_outside_jax_names_no_jax_call():
    scores = entry("8.00G", "f32[8,16,4096,4096]{3,2,1,0:T(8,128)}")
    for error in (
        HEADLINE.format("20.00G", "15.48G", "4.52G") + scores,
        ALLOCATE.format("1G", "9M"),
    ):
        assert "jax." in said(error)
        for trace in ('File "torch_xla/core/xla_model.py"', "tensorflow.python.framework.errors"):
            assert "jax" not in said(f"{trace}\n{error}").lower()
            assert "tpumem.profile" not in said(f"{trace}\n{error}")
    assert kinds(f"torch_xla\n{scores}") == ["flash_attention"]


def test_run_time_advice_fits_what_failed():
    loading = "Error loading program 'jit_decode': " + ALLOCATE.format("2.00G", "1.00G")
    assert "2.00 GiB to load it" in said(loading) and "one array" not in said(loading)
    assert "lower gpu_memory_utilization" in said(f"File vllm/engine.py\n{loading}")
    assert "live_arrays" not in said(f"File vllm/engine.py\n{loading}")
    whole = said(ALLOCATE.format("24.00G", "15.70G"))
    assert "more than the whole device" in whole and "Other arrays" not in whole
    assert "fragmented" in said(ALLOCATE.format("1.00G", "3.00G"))


def test_on_chip_advice_fits_what_failed():
    assert "raise vmem_limit_bytes above 17.00 MiB" in said(SCOPED.format(KERNEL, "17.00"))
    assert "vmem_limit_bytes" not in said(SCOPED.format(KERNEL, "600.00"))  # no chip has that
    fusion = said(SCOPED.format("fusion.3 = f32[8]{0} fusion(%x)", "17.00"))
    assert "xla_tpu_scoped_vmem_limit_kib=18432" in fusion
    spill = said(
        "Ran out of memory in memory space vmem. Used 20.00M of 16.00M vmem.\n1. Size: 19.00M\n"
        "XLA label: register allocator spill slots call depth 2\nAllocation type: scoped"
    )
    assert "register allocator spill slots" in spill and "blocks" not in spill


def test_a_scoped_entry_alone_is_on_chip():
    text = entry("2.00M", "f32[4,1024,128]{2,1,0:T(8,128)}", "jit(f)/pallas_call", kind="scoped")
    assert [buffer.memory_space for buffer in tpumem.load(text).buffers] == [1]
    assert "not an HBM problem" in said(text) and kinds(text) == []


@pytest.mark.parametrize(
    "words",
    [
        "was not able to go from sharding {devices=[2,1]<=[2]} to {devices=[1,2]<=[2]} without "
        "doing a full rematerialization of the tensor for HLO operation:",
        "cannot go from sharding {devices=[2,1]<=[2]} to {devices=[1,2]<=[2]} efficiently for HLO "
        "operation",
    ],
)
def test_a_sharding_warning_is_explained(words):
    text = (
        f"Involuntary full rematerialization. The compiler {words} %gather.7 = f32[512,512]{{1,0}}"
    )
    assert tpumem.load(text).fits is None
    assert "reshard gather.7" in said(text) and "to {devices=[1,2]<=[2]}" in said(text)


def test_a_warning_before_an_error_keeps_its_figures():
    warning = (
        "Can't reduce memory use below 5.00GiB by rematerialization; only reduced to 9.00GiB\n"
    )
    profile = tpumem.load(warning * 2 + "Out of memory while trying to allocate 8000000000 bytes.")
    assert profile.out_of_memory
    assert sum("to 9.00 GiB" in note and "5.00 GiB" in note for note in profile.notes) == 1


def test_a_memory_analysis_and_its_text():
    import jax

    step = jax.jit(lambda x, y: jax.numpy.tanh(x @ y) @ y, donate_argnums=0)
    stats = (
        step.lower(*[jax.ShapeDtypeStruct((256, 256), "float32")] * 2).compile().memory_analysis()
    )
    held = stats.argument_size_in_bytes + stats.output_size_in_bytes - stats.alias_size_in_bytes
    for source in (stats, str(stats)):
        profile = tpumem.load(source)
        assert (profile.peak_bytes, profile.fits) == (held + stats.temp_size_in_bytes, None)


def test_a_memory_usage_report():
    profile = tpumem.load(
        "Memory Space: default (color=0)\nTotal bytes: 805306368 (768.00MiB)\n"
        "cumulative_size; size; offset; used_by_n_values; shapes_list\n"
        "512.00MiB( 67%); 512.00MiB; 0; 3; s32[8], 2×f32[8192,16384]\n"
        "768.00MiB(100%); 256.00MiB; 536870912; 1; bf16[8192,16384]\n"
        "Memory Space: host (color=5)\nTotal bytes: 4294967296 (4.00GiB)\n"
    )
    assert profile.peak_bytes == 768 * MiB
    assert [b.shape.brief for b in profile.buffers] == ["f32[8192,16384]", "bf16[8192,16384]"]


def test_an_error_that_ends_with_a_usage_report():
    profile = tpumem.load(
        HEADLINE.format("20.00G", "15.75G", "4.25G") + "Memory usage report:\n"
        "Total bytes used: 21474836480 (20.00GiB)\n16.00GiB( 80%); 16.00GiB; 0; 1; f32[65536,65536]"
    )
    assert (profile.fits, profile.buffers[0].bytes) == (False, 16 * GiB)


def test_the_words_after_a_message_give_no_figures():
    remark = "\nI used 20 GB of 40 GB, with global 64 batches and arguments 2 before."
    for text in (
        ALLOCATE.format("1.00G", "9.00M"),
        "Out of memory while trying to allocate 9 bytes.",
    ):
        profile = tpumem.load(text + remark)
        assert (profile.peak_bytes, profile.capacity_bytes) == (None, None)
        assert profile.notes == tpumem.load(text).notes


def test_viewer_json_of_a_program_without_temporaries():
    card = {"label": "small", "logicalBufferSizeMib": 0.25}
    assert tpumem.load(
        json.dumps({"peakHeapMib": 0.25, "maxHeap": [card]}).encode()
    ).peak_bytes == (MiB / 4)


def test_a_format_without_buffers_is_named(tmp_path):
    import jax

    with pytest.raises(tpumem.FormatError, match=r"Memory Profile tool.*give the \*.xplane.pb"):
        tpumem.load(b'{"memoryProfilePerAllocator": {"0": {}}}')
    jax.profiler.save_device_memory_profile(str(tmp_path / "memory.prof"))
    plain = gzip.decompress((tmp_path / "memory.prof").read_bytes())
    for source in (tmp_path, tmp_path / "memory.prof", plain):
        with pytest.raises(tpumem.FormatError, match=r"a pprof file.*jax.profiler.trace"):
            tpumem.load(source)


def test_a_saved_message_keeps_its_figures_and_framework(tmp_path):
    profile = tpumem.load("torch_xla\n" + HEADLINE.format("18.00G", "15.48G", "2.52G") + TOTALS)
    assert profile.framework == "PyTorch/XLA"
    assert tpumem.load(tpumem.save(profile, tmp_path / "error")) == profile


@pytest.mark.parametrize("then", ["", "Out of memory while trying to allocate 20971520 bytes."])
def test_a_host_allocator_is_not_taken_for_the_gpu_s(then):
    line = "Allocator ({}_bfc) ran out of memory trying to allocate 20.00MiB (rounded to 1)\n"
    text = said(line.format("gpu_host") + then)
    assert "the host's pinned memory" in text and "20.00 MiB" in text
    assert "MEM_FRACTION" not in text
    assert "MEM_FRACTION" in said(line.format("GPU_0") + then)


def test_what_can_be_reserved_is_given_where_it_is_less_than_is_free():
    text = (
        "Attempting to reserve 5.00G at the bottom of memory. That was not possible. "
        "There are 7.00G free, 0B reserved, and {} reservable."
    )
    assert "Only 2.25 GiB could be reserved" in said(text.format("2.25G"))
    assert "could be reserved" not in said(text.format("7.00G"))


def test_entries_without_sizes_still_name_their_op():
    listed = "XLA label: %fusion.7 = f32[8,96]{1,0} fusion(f32[8]{0})\nAllocation type: scoped\n"
    text = said(f"Ran out of memory in memory space vmem.\n{listed * 2}")
    assert "The message lists fusion.7, and gives no sizes." in text
    assert "names no Pallas kernel" in text and "rest of the message" not in text


def test_the_rounding_of_a_total_is_not_taken_from_a_small_part():
    text = GPU.format(wanted=GiB, arguments="6.01GiB", temporaries="2.01GiB", total="8.21GiB")
    text = text.replace("live_out allocation: 6.01GiB", "live_out allocation: 198.00MiB")
    assert "6.01 GiB of arguments, 2.01 GiB of temporaries and 198.0 MiB of outputs" in said(text)
    assert tpumem.breakdown(tpumem.load(text)).bytes == tpumem.load(text).peak_bytes


def test_a_path_that_is_cut_off_is_no_source_line():
    text = '1. Size: 2.00G\nOperator: op_name="jit(f)/mul" source_file="/opt/env/li'
    assert tpumem.load(text).buffers[0].source is None


def test_rounding_an_axis_up_is_not_offered_as_a_saving():
    text = said(entry("4.00G", "f32[8388608,5]{1,0:T(8,128)}"))
    assert "A length of 128 would put the padding to use, but would free none of it." in text


def test_tensorflow_shows_in_the_type_of_an_op():
    text = entry("1.00G", "f32[16384,16384]{1,0:T(8,128)}").replace("op_name", "op_type={} op_name")
    assert tpumem.load(text.replace("{}", '"MatMul"')).framework == "TensorFlow"
    assert tpumem.load(text.replace("{}", '"dot_general"')).framework == ""


def test_a_request_that_the_caller_can_do_without_is_no_error():
    warning = (
        "Allocator (GPU_0_bfc) ran out of memory trying to allocate 7.25GiB with "
        "freed_by_count=0. The caller indicates that this is not a failure.\n"
    )
    assert not tpumem.load(warning).out_of_memory
    error = f"Out of memory while trying to allocate {2 * GiB} bytes.\n"
    for text in (warning + error, error + warning):
        assert "A request for 2.00 GiB failed" in said(text)
        assert "could not give 7.25 GiB" in said(text)


def test_the_asynchronous_allocator_s_error_is_a_gpu_s():
    text = said(
        f"gpu_async_0 cuMemAllocAsync failed to allocate {6 * GiB} bytes: out of memory\n"
        f" Reported by CUDA: Free memory/Total memory: {2 * GiB}/{24 * GiB}"
    )
    assert "from a GPU" in text and "6.00 GiB failed at run time, with 2.00 GiB free" in text


@pytest.mark.parametrize("before", ["", "A step ran.\n" * 2000], ids=["alone", "in a long log"])
@pytest.mark.parametrize(
    ("line", "expected"),
    [
        (f"failed to alloc {3 * GiB} bytes on host", "GPU's own. A request for 3.00 GiB"),
        (
            f"could not allocate pinned host memory of size: {3 * GiB}\n2031-01-02 03:04:05.6: I",
            "GPU's own. A request for 3.00 GiB",
        ),
        (
            f"Shared memory size limit exceeded: requested {2 * MiB}, available: {MiB}",
            "shared memory, a small memory on the chip: 2.00 MiB wanted, a limit of 1.00 MiB",
        ),
    ],
)
def test_a_gpu_s_other_memories_are_not_taken_for_its_hbm(before, line, expected):
    profile, text = tpumem.load(before + line), said(before + line)
    assert profile.fits is False and profile.peak_bytes is None
    assert expected in text and "MEM_FRACTION" not in text


def test_a_warning_s_advice_does_not_contradict_the_rest():
    warning = "Can't reduce memory use below {} by rematerialization; only reduced to 9.00GiB\n"
    assert "may still run" in said(warning.format("5.00GiB"))
    failed = said(warning.format("5.00GiB") + HEADLINE.format("9.00G", "7.48G", "1.52G"))
    assert "its limit of 5.00 GiB" in failed and "may still run" not in failed
    for limit in ("0B", "-2.00GiB"):
        text = said(warning.format(limit))
        assert "leave no room" in text and "checkpoints" not in text


def test_attention_s_scores_are_not_also_called_unknown():
    text = HEADLINE.format("20.00G", "15.48G", "4.52G")
    text += entry("12.00G", "f32[12,16,4096,4096]{3,2,1,0:T(8,128)}", "jit(f)/attention/exp")
    assert "flash_attention" in kinds(text)
    assert "what its axes count" not in said(text)


def test_a_count_takes_nothing_from_the_next_line():
    text = said(f"Shared memory size limit exceeded: requested {MiB}, available: 49152\n2 errors")
    assert "1.00 MiB wanted." in text
    assert "A request" not in said("could not allocate pinned host memory of size: 4096\n7 left")
    stats = "Out of memory while trying to allocate 64 bytes.\nReserved: 512\nPeakReserved: 512\n"
    assert "reserved" not in dict(tpumem.load(stats).figures)
