# One image for every role. The wheels of torch bring the CUDA libraries, so it serves on a GPU too.
# For a further engine, add --build-arg ENGINE=llama or --build-arg ENGINE=vllm.
# --target light makes a small image without torch, for routers and cache daemons.
ARG PYTHON_IMAGE=python:3.11-slim-bookworm
ARG RUST_IMAGE=rust:1.95-slim-bookworm

FROM ${RUST_IMAGE} AS rust

FROM ${PYTHON_IMAGE} AS wheel
RUN apt-get update \
    && apt-get install --yes --no-install-recommends g++ gcc libc6-dev \
    && rm -rf /var/lib/apt/lists/*
COPY --from=rust /usr/local/cargo /usr/local/cargo
COPY --from=rust /usr/local/rustup /usr/local/rustup
ENV CARGO_HOME=/usr/local/cargo \
    RUSTUP_HOME=/usr/local/rustup \
    PATH=/usr/local/cargo/bin:$PATH \
    UV_NO_CACHE=1 \
    UV_COMPILE_BYTECODE=1
WORKDIR /src
COPY constraints.txt constraints-vllm.txt ./
RUN pip install --no-cache-dir --constraint constraints.txt maturin uv
COPY Cargo.lock Cargo.toml LICENSE README.md pyproject.toml ./
COPY rust rust
COPY python python
RUN maturin build --release --locked --out dist

FROM ${PYTHON_IMAGE} AS base
RUN useradd --uid 10001 --user-group --no-log-init --no-create-home --home-dir /tmp sdcp \
    && install --directory --owner sdcp --group sdcp /models /var/lib/sdcp
# torch asks for the user's name, which a platform that picks its own user id does not give.
# Triton and vLLM keep what they compile under HOME, which must be writable where the root is not.
ENV PATH=/opt/sdcp/bin:$PATH \
    USER=sdcp \
    HOME=/tmp \
    HF_HOME=/models \
    SDCP_STATE_DIR=/var/lib/sdcp
EXPOSE 8000
ENTRYPOINT ["sdcp"]

FROM wheel AS light-packages
# What only these need goes with them: Triton and NVIDIA's libraries.
RUN python -m venv --without-pip /opt/sdcp \
    && printf '%s\n' accelerate torch >excludes.txt \
    && uv pip install --system-certs --python /opt/sdcp/bin/python --constraint constraints.txt \
        --excludes excludes.txt "$(echo dist/*.whl)[otlp,redis,s3]"

FROM base AS light
COPY --from=light-packages /opt/sdcp /opt/sdcp
USER 10001:10001
CMD ["--help"]

FROM wheel AS full-packages
ARG ENGINE=
# How llama.cpp is built: for any processor with AVX2, and not for the one that builds the image.
ARG CMAKE_ARGS="-DGGML_NATIVE=OFF -DGGML_AVX2=ON -DLLAVA_BUILD=OFF"
RUN python -m venv --without-pip /opt/sdcp \
    && constraints=constraints.txt \
    && if [ "$ENGINE" = vllm ]; then constraints=constraints-vllm.txt; fi \
    && uv pip install --system-certs --python /opt/sdcp/bin/python --constraint $constraints \
        "$(echo dist/*.whl)[otlp,redis,s3${ENGINE:+,$ENGINE}]"

# The last stage is the one that is built by default.
FROM base AS full
ARG ENGINE=
# Triton compiles a Python module in C as an engine starts. llama.cpp needs OpenMP, and vLLM C++.
RUN case "$ENGINE" in \
        "") packages= ;; \
        llama) packages=libgomp1 ;; \
        vllm) packages=g++ ;; \
        *) echo "ENGINE is llama or vllm, not $ENGINE" >&2; exit 1 ;; \
    esac \
    && apt-get update \
    && apt-get install --yes --no-install-recommends gcc libc6-dev $packages \
    && rm -rf /var/lib/apt/lists/*
# A PYTHON_IMAGE without Python's headers fails here, and not later on a GPU.
RUN echo '#include <Python.h>' | gcc -fsyntax-only -x c - \
        -I "$(python -c 'import sysconfig; print(sysconfig.get_path("include"))')"
COPY --from=full-packages /opt/sdcp /opt/sdcp
# GKE's device plug-in mounts the driver's libraries here, and does not tell the loader.
ENV LD_LIBRARY_PATH=${LD_LIBRARY_PATH:+$LD_LIBRARY_PATH:}/usr/local/nvidia/lib64
USER 10001:10001
CMD ["serve", "--host", "0.0.0.0"]
