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
      };

      apps.${system}.default = {
        type = "app";
        program = "${pkgs.oxccl}/bin/oxccl";
      };

      devShells.${system}.default = pkgs.callPackage ./nix/shell.nix { };

      checks.${system} = {
        package = pkgs.oxccl;
      };
    };
}
