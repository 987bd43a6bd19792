FROM python:3.11-slim

ENV PYTHONUNBUFFERED=1 \
    TWOGEAR_HOME=/var/lib/twogear \
    TWOGEAR_CACHE=/var/cache/twogear

# "gpu" adds the CUDA libraries. The driver comes from the host.
ARG EXTRA=""
RUN --mount=target=/source \
    pip install --no-cache-dir -c /source/constraints.txt "/source${EXTRA:+[$EXTRA]}"

RUN useradd --uid 1000 --create-home twogear \
    && install -d -o twogear -g twogear "$TWOGEAR_HOME" "$TWOGEAR_CACHE"
USER twogear
WORKDIR /home/twogear

EXPOSE 8420
ENTRYPOINT ["twogear"]
CMD ["--help"]
