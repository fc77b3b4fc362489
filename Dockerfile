ARG BUILD_BASE=rust:1.95-bookworm
ARG RUNTIME_BASE=scratch

FROM ${BUILD_BASE} AS build
WORKDIR /src
COPY . .
RUN cargo build-static && cp target/release/keelson /keelson

FROM ${RUNTIME_BASE}
COPY --from=build /etc/ssl/certs/ca-certificates.crt /etc/ssl/certs/
COPY --from=build /keelson /keelson
USER 65532:65532
ENTRYPOINT ["/keelson"]
