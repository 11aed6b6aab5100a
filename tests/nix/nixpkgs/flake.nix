{
  description = "A stand-in for nixpkgs that builds with the host's tools";
  outputs = { self }: { };
}
