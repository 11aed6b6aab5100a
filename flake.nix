{
  description = "A collective communication library that replaces RCCL and NCCL";

  inputs.nixpkgs.url = "github:nixos/nixpkgs/nixpkgs-unstable";

  outputs =
    { self, nixpkgs }:
    let
      # ROCm has no other.
      system = "x86_64-linux";
      pkgs = import nixpkgs {
        inherit system;
        overlays = [ self.overlays.default ];
      };
    in
    {
      overlays.default = final: prev: import ./nix/overlay.nix final prev;

      packages.${system} = {
        default = pkgs.oxccl;
        sanitized = pkgs.oxccl.override { buildTests = true; };
      };

      apps.${system}.default = {
        type = "app";
        program = "${pkgs.oxccl}/bin/oxccl";
      };

      devShells.${system}.default = pkgs.callPackage ./nix/shell.nix { };

      # Each package runs its tests as it is built.
      checks.${system} = self.packages.${system};
    };
}
