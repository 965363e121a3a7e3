# docker build --tag pgdeadline:0.1.0 .
# docker exec -it NAME pgdeadline top
#
# Settings are PGDEADLINE_* variables: see docs/settings.md. The two that are set below beat a
# --config file. User 10001 must be able to read what you mount.
# With --read-only, add --tmpfs /tmp or set PGDEADLINE_ADMIN_TOKEN, or `cancel` has no token.
# Docker kills a container 10 s after SIGTERM, so add --stop-timeout 40 to let it drain.

# The full image has the C compiler that compiles the data path.
FROM python:3.13-trixie AS build
WORKDIR /src
COPY . .
RUN python -m venv /opt/pgdeadline \
    && /opt/pgdeadline/bin/pip install --no-cache-dir . \
    && /opt/pgdeadline/bin/pip uninstall --yes pip
# A failed compilation falls back to plain Python, which an image must not do unnoticed.
RUN case "$(/opt/pgdeadline/bin/pgdeadline --version)" in *compiled*) ;; *) exit 1 ;; esac

FROM python:3.13-slim-trixie
LABEL org.opencontainers.image.title="pgdeadline" \
      org.opencontainers.image.description="A Postgres proxy that stops queries when their deadline passes or their client leaves"
COPY --from=build /opt/pgdeadline /opt/pgdeadline
RUN useradd --no-log-init --uid 10001 --user-group --home-dir /nonexistent --shell /usr/sbin/nologin pgdeadline
# A number, so that Kubernetes can verify runAsNonRoot.
USER 10001:10001
ENV PATH="/opt/pgdeadline/bin:$PATH" \
    PGDEADLINE_LISTEN=0.0.0.0:6433 \
    PGDEADLINE_METRICS=0.0.0.0:9433
EXPOSE 6433 9433
# Move the metrics port by its variable, not by a flag. With metrics off, add --no-healthcheck.
# Not urllib, which would send the request to $http_proxy.
HEALTHCHECK --interval=10s --timeout=5s --start-period=15s \
    CMD ["python", "-ISc", "import http.client, os, sys; web = http.client.HTTPConnection(os.environ['PGDEADLINE_METRICS'], timeout=3); web.request('GET', '/readyz'); sys.exit(web.getresponse().status != 200)"]
ENTRYPOINT ["pgdeadline"]
CMD ["serve"]
