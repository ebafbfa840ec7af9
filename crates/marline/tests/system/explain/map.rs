//! The map, in a real browser.

use marline_testbed::objects::{self, service};
use marline_testbed::process::assert_has;
use marline_testbed::{Run, World};
use serde_json::json;

use super::case::Case;

tests! { "chromium" => [the_map_shows_searches_and_keeps_text_as_text] }

fn the_map_shows_searches_and_keeps_text_as_text(world: &World) {
    let case = Case::new(world, 1, "");
    let (_pod, web) = (case.run(0, "", "8080"), case.web(json!({})));
    let mut odd = service("odd", json!({"selector": {"app": "none"}}));
    odd["metadata"]["annotations"] = json!({"marline.dev/tenant": "\u{1b}[2J"});
    case.cluster.api.create(&odd);
    let mut pod = objects::pod(
        "odd",
        "<img src=x onerror=\"document.title='ran'\">",
        "app=web",
    );
    pod["status"] = objects::running(&[[192, 168, 9, 9].into()])["status"].take();
    case.cluster.api.create(&pod);
    let said = case
        .cluster
        .on(0, "marline explain svc/odd")
        .finished()
        .stdout;
    assert!(said.contains("[2J") && !said.contains('\u{1b}'), "{said}");
    for number in 0..5000 {
        case.cluster
            .api
            .create(&service(&format!("s{number}"), json!({})));
    }
    case.cluster.sh(0, "marline map -o map.html");
    let open = |search: &str| {
        let chromium = "chromium --headless --no-sandbox --disable-gpu --dump-dom";
        let line = format!("{chromium} file://$PWD/map.html#{search}");
        world.shell(&world.switch, &line).ok()
    };
    let page = open(web["spec"]["clusterIP"].as_str().unwrap());
    assert_has(
        &page,
        &[
            "<title>marline map</title>",
            "&lt;img src=x",
            "selector-matches-nothing",
            "5003 Services",
            "block 192.168.",
        ],
    );
    assert!(
        !page.contains("<img")
            && (4990..5003).contains(&page.matches("class=\"row item broken\" hidden").count())
    );
    assert_has(&open("default/s4999"), &[">1 found<"]);
}
