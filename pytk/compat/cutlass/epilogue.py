"""Values for a plan's `activation`. Each is an expression that `pytk.GemmPlan` takes."""

identity = "x"
relu = "relu(x)"
gelu = "gelu(x)"
silu = "silu(x)"
sigmoid = "sigmoid(x)"
tanh = "tanh(x)"
hardswish = "x * clamp(x + 3, 0, 6) / 6"


def get_activations() -> list[str]:
    return [identity, relu, gelu, silu, sigmoid, tanh, hardswish]
