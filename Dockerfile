# One image for every role. The wheels of torch bring the CUDA libraries, so it serves on a GPU too.
# For a further engine, add --build-arg ENGINE=llama or --build-arg ENGINE=vllm.
ARG PYTHON_IMAGE=python:3.11-slim-bookworm
ARG RUST_IMAGE=rust:1.95-slim-bookworm

FROM ${RUST_IMAGE} AS rust

FROM ${PYTHON_IMAGE} AS build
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
ARG ENGINE=
# How llama.cpp is built: for any processor with AVX2, and not for the one that builds the image.
ARG CMAKE_ARGS="-DGGML_NATIVE=OFF -DGGML_AVX2=ON -DLLAVA_BUILD=OFF"
RUN python -m venv --without-pip /opt/sdcp \
    && constraints=constraints.txt \
    && if [ "$ENGINE" = vllm ]; then constraints=constraints-vllm.txt; fi \
    && uv pip install --system-certs --python /opt/sdcp/bin/python --constraint $constraints \
        "$(echo dist/*.whl)[otlp,redis,s3${ENGINE:+,$ENGINE}]"

FROM ${PYTHON_IMAGE}
ARG ENGINE=
# llama.cpp needs OpenMP, and vLLM compiles kernels as it starts.
RUN case "$ENGINE" in \
        "") exit 0 ;; \
        llama) packages=libgomp1 ;; \
        vllm) packages="g++ gcc libc6-dev" ;; \
        *) echo "ENGINE is llama or vllm, not $ENGINE" >&2; exit 1 ;; \
    esac \
    && apt-get update \
    && apt-get install --yes --no-install-recommends $packages \
    && rm -rf /var/lib/apt/lists/*
RUN useradd --uid 10001 --user-group --no-log-init --no-create-home --home-dir /tmp sdcp \
    && install --directory --owner sdcp --group sdcp /models /var/lib/sdcp
COPY --from=build /opt/sdcp /opt/sdcp
# torch asks for the user's name, which a platform that picks its own user id does not give.
ENV PATH=/opt/sdcp/bin:$PATH \
    USER=sdcp \
    HOME=/tmp \
    HF_HOME=/models \
    SDCP_STATE_DIR=/var/lib/sdcp
USER 10001:10001
EXPOSE 8000
ENTRYPOINT ["sdcp"]
CMD ["serve", "--host", "0.0.0.0"]
