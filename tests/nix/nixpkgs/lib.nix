# The functions of nixpkgs' lib that oxccl and this stand-in use.
rec {
  inherit (builtins) concatStringsSep mapAttrs;

  optionals = condition: items: if condition then items else [ ];
  optionalString = condition: text: if condition then text else "";
  hasPrefix = prefix: text: builtins.substring 0 (builtins.stringLength prefix) text == prefix;
  makeLibraryPath = packages: concatStringsSep ":" (map (package: "${package}/lib") packages);
  filterAttrs =
    keep: set: removeAttrs set (builtins.filter (name: !keep name set.${name}) (builtins.attrNames set));

  licenses = {
    mit = "MIT";
    asl20 = "Apache-2.0";
  };

  fix = make: let self = make self; in self;
  extends = overlay: make: final: let prev = make final; in prev // overlay final prev;
  makeScope =
    make: fix make // { overrideScope = overlay: makeScope (extends overlay make); };

  makeOverridable =
    make: arguments: make arguments // { override = more: makeOverridable make (arguments // more); };
  callPackageWith =
    packages: file: arguments:
    let
      make = import file;
    in
    makeOverridable make (builtins.intersectAttrs (builtins.functionArgs make) packages // arguments);
}
