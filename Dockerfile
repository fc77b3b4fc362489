ARG BUILD_BASE=rust:1.95-bookworm
ARG RUNTIME_BASE=scratch

FROM ${BUILD_BASE} AS build
WORKDIR /src
COPY . .
# Static, so that the image needs nothing else. `make release` links the same way.
RUN cargo rustc --release --locked --package keelson --bin keelson -- \
      -C target-feature=+crt-static -C link-arg=-Wl,-z,pack-relative-relocs \
 && cp target/release/keelson /keelson

FROM ${RUNTIME_BASE}
COPY --from=build /etc/ssl/certs/ca-certificates.crt /etc/ssl/certs/
COPY --from=build /keelson /keelson
USER 65532:65532
ENTRYPOINT ["/keelson"]
