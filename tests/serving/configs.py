"""Pieces of config.pbtxt."""


def tensor(kind, name, data_type="FP32", dims="-1", more=""):
    return f'{kind} {{ name: "{name}" data_type: TYPE_{data_type} dims: [{dims}] {more} }}\n'


def x_to_y(data_type="FP32", dims="-1", max_batch_size=0):
    inputs, outputs = tensor("input", "x", data_type, dims), tensor("output", "y", data_type, dims)
    return f"max_batch_size: {max_batch_size}\n{inputs}{outputs}"


def gated(more="", max_batch_size=8, instances=1):
    group = f"instance_group {{ count: {instances} kind: KIND_CPU }}\n" if instances else ""
    return x_to_y("INT32", "1", max_batch_size) + group + more


def step(model, inputs, outputs, version=-1):
    """`inputs` and `outputs` map the model's names to the ensemble's."""
    maps = [
        f'{field} {{ key: "{key}" value: "{value}" }}'
        for field, names in (("input_map", inputs), ("output_map", outputs))
        for key, value in names.items()
    ]
    return f'step {{ model_name: "{model}" model_version: {version} {" ".join(maps)} }}\n'


def link(model, source, destination, version=-1):
    """A step of a model that takes x and gives y."""
    return step(model, {"x": source}, {"y": destination}, version)


def ensemble(*steps, signature=None):
    schedule = f"ensemble_scheduling {{\n{''.join(steps)}}}\n"
    return f'platform: "ensemble"\n{signature or x_to_y()}{schedule}'
