# The release workflow builds it from a folder that holds the Linux binary and the licences.
# The base has glibc and the CA certificates, and no shell.
FROM gcr.io/distroless/cc-debian13:nonroot
COPY LICENSE-APACHE LICENSE-MIT /usr/share/doc/verdis/
COPY verdis /usr/local/bin/
# A number, so that Kubernetes can check `runAsNonRoot`.
USER 65532:65532
ENTRYPOINT ["/usr/local/bin/verdis"]
