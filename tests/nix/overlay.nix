# What a user of the overlay counts on. It builds nothing.
{ overlay, nixpkgs }:
let
  pkgs = import nixpkgs {
    system = "x86_64-linux";
    overlays = [ overlay ];
  };
  inherit (pkgs.rocmPackages) rccl rocshmem gfx1100;
  targets = [ "gfx90a" "gfx942" ];
in
assert rccl.drvPath == pkgs.oxccl.drvPath;
assert (builtins.head rocshmem.buildInputs).drvPath == rccl.drvPath;
assert (rccl.override { gpuTargets = targets; }).OXCCL_GPU_TARGETS == "gfx90a,gfx942";
assert (rccl.override { clr.outPath = "/no-local-targets"; }).OXCCL_GPU_TARGETS == "";
assert gfx1100.rccl.OXCCL_GPU_TARGETS == "gfx1100";
assert !rccl.doCheck && (rccl.override { buildTests = true; }).doCheck;
true
