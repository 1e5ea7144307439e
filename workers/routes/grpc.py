"""The gRPC gateway's routes. A body is `{"protobuf": bytes}`; protobuf is imported with the first."""

from tailrace.workers.job import Call, Context, Job, Reply, Route


def generate(call: Call, context: Context) -> Job:
    from tailrace.workers.grpc.request import read_request

    return read_request(call, context)


def model_info(call: Call, context: Context) -> Reply:
    from tailrace.workers.grpc.model_info import describe_model

    return Reply(describe_model(context), "application/protobuf")


ROUTES: dict[str, Route] = {"_grpc/Generate": generate, "_grpc/GetModelInfo": model_info}
