//! The data plane's snapshots are printed without `nft`. This shows that they are in its syntax.

use std::path::Path;

use marline_testbed::{Run, World};

tests! { "" => [nft_accepts_every_ruleset_snapshot] }

fn nft_accepts_every_ruleset_snapshot(world: &World) {
    let host = world.host("n1", 11);
    let folder = Path::new(env!("CARGO_MANIFEST_DIR")).join("../dataplane/snapshots");
    let mut checked = 0;
    for entry in std::fs::read_dir(folder).unwrap() {
        let path = entry.unwrap().path();
        if path.extension().is_some_and(|extension| extension == "nft") {
            let command = format!("nft --check --file '{}'", path.display());
            world.shell(&host, &command).ok();
            checked += 1;
        }
    }
    assert!(checked > 0);
}
