#!/usr/bin/env bash
# The phases of nixpkgs' standard builder that oxccl uses, in the same order.
# shellcheck disable=SC2154,SC2086 # Nix sets the variables, and joins lists with spaces.
set -eo pipefail

# As root, cargo would create the home that Nix counts on being absent.
export HOME=$TMPDIR PATH=$hostPath CARGO_INCREMENTAL=0
for input in $nativeBuildInputs; do
    PATH=$input/bin:$PATH
done

# Of a plain package only the packaging is under test, so it is built the quick way.
[[ -n $doCheck ]] || export CARGO_PROFILE_RELEASE_OPT_LEVEL=0 CXXFLAGS="-O1 -Dalways_inline="
# The one hardening flag that is known to change what the tests see.
[[ -z $doCheck || $hardeningDisable == *strictoverflow* ]] || export CCC_OVERRIDE_OPTIONS="# +-fwrapv"
# The whole conformance suite and the unit tests under the sanitizers are for `make sanitize`.
export ONLY="planted api c sample plugins verbs"

runHook() { eval "${!1}"; }

# The host has /usr/bin/env, so there is nothing to patch.
patchShebangs() { ls "$@" >/dev/null; }

if [[ -n $src ]]; then
    cp -r "$src" source
    chmod -R u+w source
    cd source
    for input in $nativeBuildInputs; do
        # shellcheck source=/dev/null
        [[ ! -f $input/nix-support/setup-hook ]] || . "$input/nix-support/setup-hook"
    done
    runHook postPatch
    make $makeFlags $buildFlags
    [[ -z $doCheck ]] || make $makeFlags $checkTarget
fi

runHook installPhase

if [[ -n $src ]]; then
    find "$out/bin" "$out/lib" -maxdepth 1 -type f -exec patchelf --shrink-rpath {} +
    runHook postFixup
    [[ -z $doInstallCheck ]] || runHook installCheckPhase
fi
