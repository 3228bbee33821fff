# docs/running.md describes the build arguments. The base is any Debian with python3 and venv;
# the default has the Python that constraints.txt was pinned on.
ARG BASE_IMAGE=python:3.11-slim-bookworm


FROM ${BASE_IMAGE} AS build

# uv knows where PyTorch keeps each of its builds. It stays out of the final image.
ARG PIP_INDEX_URL
RUN python3 -m venv /opt/uv \
    && /opt/uv/bin/pip install --no-cache-dir uv==0.13.15 \
    && python3 -m venv --without-pip /opt/gradsight
# Bytecode is compiled here because the service's user cannot write it, and would compile torch at
# every start. Nothing else may write to /opt/gradsight, or its layer would change with the source.
ENV PATH=/opt/gradsight/bin:/opt/uv/bin:$PATH \
    PYTHONDONTWRITEBYTECODE=1 \
    UV_COMPILE_BYTECODE=1 \
    UV_CONSTRAINT=/src/constraints.txt \
    UV_DEFAULT_INDEX=${PIP_INDEX_URL} \
    UV_NO_CACHE=1 \
    UV_PYTHON=/opt/gradsight/bin/python \
    UV_SYSTEM_CERTS=1
WORKDIR /src

# A mirror of PyTorch's index is asked for these two packages only. PyPI then gives whatever is still
# missing: their dependencies or, for `cuda`, everything. The CPU build ships its own C++ tests.
ARG TORCH=cpu
ARG TORCH_INDEX_URL
COPY constraints.txt ./
RUN if [ "$TORCH" = cuda ]; then \
        true; \
    elif [ -n "$TORCH_INDEX_URL" ]; then \
        uv pip install --no-deps --default-index "$TORCH_INDEX_URL" torch torchvision; \
    elif ! uv pip install --torch-backend "$TORCH" torch torchvision; then \
        [ "$TORCH" = cpu ] \
        && echo "######## WARNING: NO CPU BUILD OF TORCH COULD BE INSTALLED. Taking PyPI's instead," \
            "which includes CUDA and makes the image several GB larger. ########" >&2; \
    fi \
    && uv pip install torch torchvision \
    && rm -rf /opt/gradsight/lib/*/site-packages/torch/test \
        /opt/gradsight/lib/*/site-packages/torch/bin/test_*

ARG EXTRAS=transformers,postgres,dicom,heic,onnx,keras,opencv,s3,parquet,volumes,tiff
COPY pyproject.toml ./
RUN uv pip install --requirements pyproject.toml ${EXTRAS:+--extra "$EXTRAS"} \
    && python -c "import timm, torch; print('Installed torch', torch.__version__)"

COPY README.md LICENSE ./
COPY app app
COPY explain explain
COPY models models
RUN uv pip install --no-deps --prefix /opt/package . && chmod -R a+rX /opt/package

# Drawing a map fetches only the files that the model needs, and shows that it works. They go to
# /models/OWNER/NAME, since a volume on /cache would hide them there.
ARG BAKE_MODEL
RUN mkdir /models && if [ -n "$BAKE_MODEL" ]; then \
        folder="/models/${BAKE_MODEL%@*}" \
        && HF_HOME=/tmp/hub PYTHONPATH="$(echo /opt/package/lib/*/site-packages)" \
            /opt/package/bin/gradsight explain app/samples/cat.jpg --model "$BAKE_MODEL" --precision exact \
        && mkdir -p "$folder" \
        && cp --recursive --dereference /tmp/hub/hub/models--*/snapshots/*/. "$folder" \
        && chmod -R a+rX /models \
        && { [ -e "/models/$BAKE_MODEL" ] || ln -s "$folder" "/models/$BAKE_MODEL"; }; \
    fi


FROM ${BASE_IMAGE}

# On a GPU, torch.compile builds its kernels' launchers with a C compiler.
ARG TORCH=cpu
RUN useradd --create-home --uid 1000 --user-group gradsight \
    && install --directory --owner gradsight --group gradsight /data /cache \
    && if [ "$TORCH" != cpu ]; then \
        apt-get update \
        && apt-get install -y --no-install-recommends gcc libc6-dev \
        && rm -r /var/lib/apt/lists/*; \
    fi

COPY --from=build /opt/gradsight /opt/gradsight
COPY --from=build /models /models
COPY --from=build /opt/package /opt/gradsight

ARG BAKE_MODEL
ENV PATH=/opt/gradsight/bin:$PATH \
    GRADSIGHT_HOST=0.0.0.0 \
    GRADSIGHT_MODELS=${BAKE_MODEL:+/models/$BAKE_MODEL} \
    GRADSIGHT_DATA_DIR=/data \
    GRADSIGHT_CACHE_DIR=/cache/gradsight \
    HF_HOME=/cache/huggingface \
    MPLCONFIGDIR=/cache/matplotlib
# A path comes before a Hub id, so from here a baked model also answers to its id.
WORKDIR /models
# By number, so that Kubernetes can verify runAsNonRoot.
USER 1000:1000
VOLUME ["/data", "/cache"]
EXPOSE 8000

# The first start downloads the model and measures its precision plans. http.client, unlike urllib,
# ignores proxy variables.
HEALTHCHECK --interval=10s --timeout=10s --start-period=10m --retries=3 \
    CMD ["python", "-I", "-c", "import http.client, os, sys; port = int(os.environ.get('GRADSIGHT_PORT') or 8000); server = http.client.HTTPConnection('127.0.0.1', port, timeout=8); server.request('GET', '/readyz'); answer = server.getresponse(); print(answer.read().decode()); sys.exit(answer.status != 200)"]
ENTRYPOINT ["gradsight"]
CMD ["serve"]
