# From the project's root: docker build -f deploy/Dockerfile -t baton:0.1.0 .
FROM rust:1.95-bookworm AS build
WORKDIR /src
COPY . .
RUN --mount=type=cache,target=/usr/local/cargo/registry \
    --mount=type=cache,target=/src/target \
    cargo build --release --locked && cp target/release/baton /baton

FROM gcr.io/distroless/cc-debian12:nonroot
COPY --from=build /baton /usr/local/bin/baton
USER 65532:65532
# Off loopback, the admin API refuses changes until BATON_ADMIN_TOKEN is set.
ENV BATON_LISTEN=0.0.0.0:8800 BATON_ADMIN_LISTEN=0.0.0.0:8801
EXPOSE 8800 8801
ENTRYPOINT ["/usr/local/bin/baton"]
CMD ["serve"]
