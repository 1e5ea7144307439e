# From the repository's root: docker build -f examples/Dockerfile --tag=tailrace .
# The full Python image has the C++ compiler that the CPU kernels need, and the C compiler and headers that Triton needs
# at run time. PyPI's torch brings CUDA's libraries, so the host supplies only the driver.
FROM python:3.11-bookworm
RUN apt-get update && apt-get install -y --no-install-recommends tini && rm -rf /var/lib/apt/lists/*

COPY setup.py setup.cfg pyproject.toml MANIFEST.in constraints.txt README.md /src/
COPY engine /src/engine
COPY ipc /src/ipc
COPY tailrace /src/tailrace
COPY workers /src/workers
# An install goes on without an extension that fails to compile. The import makes that fail the build.
RUN pip install --no-cache-dir --constraint /src/constraints.txt '/src[cuda,grpc,images,otel]' \
    && python -c 'import tailrace.engine.kernels.cpu._portable, tailrace.workers._one_pass' \
    && rm -rf /src \
    && useradd --uid 1000 --create-home tailrace \
    && install -d -o tailrace /cache

USER 1000
ENV HF_HOME=/cache/huggingface TRITON_CACHE_DIR=/cache/triton
EXPOSE 8000 8001

# tini passes SIGTERM on, and reaps orphans. As process 1, the launcher would ignore SIGTERM while it downloads a model.
ENTRYPOINT ["tini", "--", "tailrace"]
