# Has only packages and functions that nixpkgs has, so that any other fails here too. Of
# mkDerivation's attributes, only those that builder.sh reads have an effect.
# tests/nix/run adds host.nix, the vendored crates and the stand-in libraries.
{ system, overlays }:
let
  lib = import ./lib.nix;
  host = import ./host.nix;

  mkDerivation =
    {
      pname,
      version ? "0",
      env ? { },
      passthru ? { },
      meta ? { },
      ...
    }@attributes:
    derivation (
      removeAttrs attributes [ "env" "passthru" "meta" ]
      // env
      // {
        inherit system;
        name = "${pname}-${version}";
        builder = host.bash;
        args = [ ./builder.sh ];
        hostPath = host.path;
      }
    )
    // passthru
    // { inherit meta; };

  package = pname: installPhase: mkDerivation { inherit pname installPhase; };

  # A package of the host's programs, each under the name that it has in nixpkgs.
  programs =
    pname: links:
    package pname (
      "mkdir -p $out/bin\n"
      + toString (builtins.attrValues (lib.mapAttrs (name: path: "ln -s ${path} $out/bin/${name}\n") links))
    );

  libraries = pname: folder: package pname "mkdir $out; cp -r ${folder} $out/lib";

  clang = programs "clang" { clang = host.clang; "clang++" = host.clang; };
  stdenv.mkDerivation =
    attributes:
    mkDerivation (
      attributes
      // {
        nativeBuildInputs = attributes.nativeBuildInputs ++ [ clang ];
        CC = "clang";
        CXX = "clang++";
      }
    );

  rocmScope =
    localGpuTargets:
    lib.makeScope (self: {
      clr = libraries "clr" ./hip // { inherit localGpuTargets; };
      rocm-runtime = package "rocm-runtime" "mkdir -p $out/lib";
      rccl = throw "the overlay has left the vendor's rccl in place";
      rocshmem.buildInputs = [ self.rccl ];
    });

  shellWith =
    { stdenv }:
    {
      __functor =
        _:
        { inputsFrom, packages, env }:
        stdenv.mkDerivation {
          inherit env;
          pname = "nix-shell";
          nativeBuildInputs = packages ++ builtins.concatMap (input: input.nativeBuildInputs) inputsFrom;
          installPhase = "export > $out";
        };
    };

  base = final: {
    inherit lib;
    callPackage = lib.callPackageWith final;
    mkShell = lib.makeOverridable shellWith { stdenv = throw "the default compiler is not clang 22"; };

    cargo = programs "cargo" { inherit (host) cargo; };
    rustc = programs "rustc" { inherit (host) rustc rustdoc; };
    clippy = programs "clippy" { };
    rustfmt = programs "rustfmt" { };
    python3 = programs "python3" { };
    rustPlatform = {
      cargoSetupHook = package "cargo-setup-hook" "install -D ${./cargo-hook.sh} $out/nix-support/setup-hook";
      importCargoLock =
        { lockFile }:
        package "cargo-vendor-dir" "cp -r ${./crates} $out; chmod u+w $out; cp ${lockFile} $out/Cargo.lock";
    };
    llvmPackages_22 = {
      inherit stdenv;
      clang-unwrapped = clang;
      llvm = programs "llvm" { };
      lld = programs "lld" { "ld.lld" = host.lld; };
    };

    addDriverRunpath.driverLink = "/run/opengl-driver";
    rdma-core = libraries "rdma-core" ./verbs;
    # One target, to keep the build short.
    rocmPackages = rocmScope [ "gfx942" ] // { gfx1100 = rocmScope [ "gfx1100" ]; };
  };
in
lib.fix (builtins.foldl' (make: overlay: lib.extends overlay make) base overlays)
