"""The log says when torch serves a layer that has one of our kernels."""

from types import SimpleNamespace

from vllm_arc.layers import layer_op, linear


def test_a_fallback_is_logged_when_it_first_happens(monkeypatch):
    said = []
    monkeypatch.setattr(layer_op.logger, "info_once", lambda *a: said.append(a[0] % a[1:]))
    op = layer_op.LayerOp()
    for _ in range(2):
        op.note_fallback("RMSNorm of float32 inputs")
    (line,) = said
    assert op.fallback == "RMSNorm of float32 inputs" and op.fallback in line


def test_each_part_of_a_fused_linear_layer_has_its_row_limit_named(main_device):
    dense, int4 = (SimpleNamespace(label=one, kernel_names=["gemv"]) for one in ("16-bit", "int4"))
    few, more = main_device.dense_gemv_rows, main_device.manifest.dequantized_rows - 1
    assert linear._torch_note([dense]).endswith(f"above {few} rows")
    assert linear._torch_note([int4]).endswith(f"above {more} rows")
    assert linear._torch_note([int4, dense]).endswith(
        f"above {more} rows, and above {few} for the 16-bit part"
    )
