#!/usr/bin/env bash
# Like cargoSetupHook: cargo gets its crates from $cargoDeps, which must match the lock file.
# shellcheck disable=SC2154 # Nix sets it.
cmp Cargo.lock "$cargoDeps/Cargo.lock"
mkdir ../.cargo
cat >../.cargo/config.toml <<END
source.crates-io.replace-with = "vendored"
source.vendored.directory = "$cargoDeps"
END
