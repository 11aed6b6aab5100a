# Adds `oxccl`, and makes it the `rccl` of ROCm's package set.
final: prev:
let
  inherit (prev) lib;

  # Not the scope's callPackage, which would bring ROCm's own compiler.
  replaceRccl =
    scope:
    scope.overrideScope (
      rocm: _: { rccl = final.callPackage ./package.nix { inherit (rocm) clr rocm-runtime; }; }
    );

  # The sets for one GPU family, such as rocmPackages.gfx942, do not outlast overrideScope.
  families = lib.filterAttrs (name: _: lib.hasPrefix "gfx" name) prev.rocmPackages;
in
{
  rocmPackages =
    prev.rocmPackages // replaceRccl prev.rocmPackages // lib.mapAttrs (_: replaceRccl) families;

  oxccl = final.rocmPackages.rccl;
}
