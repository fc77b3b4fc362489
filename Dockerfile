ARG BUILD_BASE=rust:1.95-bookworm
ARG RUNTIME_BASE=scratch

FROM ${BUILD_BASE} AS build
WORKDIR /src
COPY . .
# Static, so that the image needs nothing else. Naming the target keeps the flag away from build scripts.
RUN target="$(rustc --print host-tuple)" \
 && RUSTFLAGS="-C target-feature=+crt-static" cargo build --release --locked --package keelson --target "$target" \
 && cp "target/$target/release/keelson" /keelson

FROM ${RUNTIME_BASE}
COPY --from=build /etc/ssl/certs/ca-certificates.crt /etc/ssl/certs/
COPY --from=build /keelson /keelson
USER 65532:65532
ENTRYPOINT ["/keelson"]
