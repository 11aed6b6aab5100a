# make nix-test             set up, and run `nix flake check` on a stand-in nixpkgs

.PHONY: nix-test
nix-test: setup
	@scripts/setup --packages nix-bin patchelf git python3 $(SANITIZE_PACKAGES)
	tests/nix/run $(ONLY)
