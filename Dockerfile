ARG BASE_IMAGE=python:3.12-slim-bookworm
FROM ${BASE_IMAGE}

ARG EXTRAS=transformers,postgres,dicom,heic
COPY pyproject.toml constraints.txt README.md LICENSE /src/
COPY app /src/app
COPY explain /src/explain
COPY models /src/models
RUN python3 -m venv /opt/gradsight \
    && /opt/gradsight/bin/pip install --no-cache-dir --constraint /src/constraints.txt "/src[${EXTRAS}]" \
    && rm -r /src \
    && useradd --create-home --uid 1000 gradsight \
    && install --directory --owner gradsight /data /cache

USER gradsight
ENV PATH=/opt/gradsight/bin:$PATH \
    GRADSIGHT_HOST=0.0.0.0 \
    GRADSIGHT_DATA_DIR=/data \
    GRADSIGHT_CACHE_DIR=/cache/gradsight \
    HF_HOME=/cache/huggingface
VOLUME ["/data", "/cache"]
EXPOSE 8000
ENTRYPOINT ["gradsight"]
CMD ["serve"]
