from gpt_mesh.planning.kernels import Kernel, kernels_of

HLO = """HloModule step

%half (p: f32[8,4]) -> bf16[4,4] {
  %p = f32[8,4]{1,0} parameter(0)
  %top = f32[4,4]{1,0} slice(%p), slice={[0:4], [0:4]}
  ROOT %narrow = bf16[4,4]{1,0} convert(%top)
}

%put (stack: f32[8,4], new: f32[1,2]) -> f32[16,2] {
  %stack = f32[8,4]{1,0} parameter(0)
  %new = f32[1,2]{1,0} parameter(1)
  %view = f32[16,2]{1,0} bitcast(%stack)
  %zero = s32[] constant(0)
  ROOT %updated = f32[16,2]{1,0} dynamic-update-slice(%view, %new, %zero, %zero)
}

%body (state: (s32[], pred[6])) -> (s32[], pred[6]) {
  %state = (s32[], /*index=1*/pred[6]{0}) parameter(0)
  %mask = pred[6]{0} get-tuple-element(%state), index=1
  ROOT %again = pred[6]{0} copy(%mask)
}

ENTRY %main (x: f32[8,4]) -> bf16[4,4] {
  %x = f32[8,4]{1,0} parameter(0), metadata={op_name="f(x)"}
  %cast = bf16[4,4]{1,0} fusion(%x), kind=kLoop, calls=%half
  %pair = f32[1,2]{1,0} constant({{1, 2}})
  %row = f32[16,2]{1,0} fusion(%x, %pair), kind=kLoop, calls=%put
  %gemm = (bf16[4,4]{1,0}, s8[4096]{0}) custom-call(%cast, %cast), custom_call_target="__cublas$lt$matmul"
  %flash = (bf16[4,4]{1,0}, f32[4]{0}, u8[0]{0}) custom-call(%cast), custom_call_target="__cudnn$fmhaSoftmax"
  %room = f32[64]{0} custom-call(), custom_call_target="AllocateBuffer"
  %loop = (s32[], pred[6]{0}) while(%x), body=%body, backend_config={"known_trip_count":{"n":"5"}}
  ROOT %y = bf16[4,4]{1,0} get-tuple-element(%gemm), index=0
}
"""


def test_a_kernel_counts_the_slices_that_it_touches_and_no_workspace_and_a_loop_its_trips():
    assert kernels_of(HLO) == [
        Kernel("cast", "other", 16 * 4 + 16 * 2),
        Kernel("row", "other", 2 * 2 * 4),
        Kernel("gemm", "matmul", 3 * 16 * 2),
        Kernel("flash", "attention", 2 * 16 * 2 + 4 * 4),
        Kernel("again", "other", 5 * 2 * 6),
    ]
