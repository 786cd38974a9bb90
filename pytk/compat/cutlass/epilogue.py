"""Values for a plan's `activation`. Each is an expression that `pytk.GemmPlan` takes."""

identity = "x"
relu = "relu(x)"
gelu = "gelu(x)"
silu = "silu(x)"
sigmoid = "sigmoid(x)"
tanh = "tanh(x)"
hardswish = "x * clamp(x + 3, 0, 6) / 6"
# As in CUTLASS, it is set together with its slope: plan.activation = (leaky_relu, 0.1).
leaky_relu = "x if x > 0 else x * {}"


def get_activations() -> list[str]:
    return [identity, relu, gelu, silu, sigmoid, tanh, hardswish, leaky_relu]
