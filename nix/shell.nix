# What `make all`, `cargo test` and `cargo clippy` need.
{
  mkShell,
  llvmPackages_22,
  oxccl,
  clippy,
  rustfmt,
  python3,
}:

mkShell.override { inherit (llvmPackages_22) stdenv; } {
  inputsFrom = [ oxccl ];
  packages = [
    clippy
    rustfmt
    python3
  ];
  env = {
    inherit (oxccl) OXCCL_CLANG;
    LD_LIBRARY_PATH = oxccl.runpath;
  };
}
