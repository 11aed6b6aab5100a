{
  lib,
  llvmPackages_22,
  rustPlatform,
  cargo,
  rustc,
  addDriverRunpath,
  rdma-core,
  clr,
  rocm-runtime,
  # As for nixpkgs' rccl. No targets means all that oxccl knows.
  gpuTargets ? clr.localGpuTargets or [ ],
  # Builds with ASan and UBSan, and runs the tests under them.
  buildTests ? false,
}:

let
  manifest = builtins.fromTOML (builtins.readFile ../Cargo.toml);

  # These are opened at run time, and a program's own HIP comes first.
  runpath = lib.makeLibraryPath [
    clr
    rocm-runtime
    rdma-core
    addDriverRunpath.driverLink
  ];
in
llvmPackages_22.stdenv.mkDerivation {
  pname = "oxccl" + lib.optionalString buildTests "-sanitized";
  inherit (manifest.workspace.package) version;

  src = builtins.path {
    name = "oxccl-source";
    path = ../.;
    filter =
      path: _:
      !builtins.elem path (
        map (name: toString ../. + "/${name}") [
          ".git"
          ".tools"
          "build"
          "result"
          "target"
        ]
      );
  };
  cargoDeps = rustPlatform.importCargoLock { lockFile = ../Cargo.lock; };

  nativeBuildInputs = [
    rustPlatform.cargoSetupHook
    cargo
    rustc
    llvmPackages_22.lld
  ];

  env = {
    # The wrapper's flags are for the host, and GPU code needs no libc.
    OXCCL_CLANG = "${llvmPackages_22.clang-unwrapped}/bin/clang";
    OXCCL_GPU_TARGETS = lib.concatStringsSep "," gpuTargets;
    CARGO_FLAGS = "--workspace --frozen";
    # The sanitizers' runtime comes with the wrapped compiler.
    SANITIZE_CC = "clang";
    SANITIZE_CXX = "clang++";
  };

  postPatch = ''
    patchShebangs scripts tests
  '';

  buildFlags = [ (if buildTests then "sanitize-build" else "all") ];

  # Fortified calls bypass ASan, -fwrapv hides overflows from UBSan, and reports need the symbols.
  hardeningDisable = lib.optionals buildTests [
    "fortify"
    "strictoverflow"
  ];
  dontStrip = buildTests;

  doCheck = buildTests;
  checkTarget = "sanitize-check";
  nativeCheckInputs = [ llvmPackages_22.llvm ];
  checkInputs = [ rdma-core ];

  installPhase = ''
    runHook preInstall
    scripts/install build${lib.optionalString buildTests "/sanitize"} "$out"
    runHook postInstall
  '';

  # After the fixup, which drops the folders that no linked library is in.
  postFixup = ''
    find "$out/bin" "$out/lib" -maxdepth 1 -type f -exec patchelf --add-rpath "${runpath}" {} +
  '';

  # ASan must be loaded first, which rules out `oxccl run`.
  doInstallCheck = !buildTests;
  installCheckPhase = ''
    runHook preInstallCheck
    # Only `oxccl run` can make that name lead to a library.
    OXCCL_BACKEND=host NCCL_SOCKET_IFNAME=lo "$out/bin/oxccl" run -- \
      "$out/bin/oxccl" bench --library librccl.so.0 --ranks 2 -b 8 -e 1M -f 32
    runHook postInstallCheck
  '';

  passthru = { inherit runpath; };

  meta = {
    inherit (manifest.package) description;
    license = [
      lib.licenses.mit
      lib.licenses.asl20
    ];
    mainProgram = "oxccl";
    platforms = [ "x86_64-linux" ];
  };
}
