"""SGLang's own environment variables."""

USE_AITER = "SGLANG_USE_AITER"
USE_TGEMM = "SGLANG_USE_ROCM_AITER_TGEMM"
