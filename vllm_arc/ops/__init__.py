"""Operations on torch tensors: validate, plan, launch. This package never imports vLLM."""
