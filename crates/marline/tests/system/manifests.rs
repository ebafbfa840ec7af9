//! `-f` with the manifests of a whole application.

use marline_testbed::process::assert_has;
use marline_testbed::{Run, World};

tests! {
    "helm kubectl" => [a_rendered_chart_gives_the_lab_its_services],
    "" => [nothing_to_apply_is_an_error],
}

fn a_rendered_chart_gives_the_lab_its_services(world: &World) {
    let sh = |line: &str| world.shell(&world.switch, line);
    sh("helm create web; helm template shop web > shop.yaml").ok();
    sh("marline lab --nodes 1 -f shop.yaml -- true")
        .fails_with(&["shop.yaml, line", "--skip-unserved"]);
    for folder in ["web", "web/templates"] {
        sh(&format!(
            "marline lab --nodes 1 -f {folder} --skip-unserved -- true"
        ))
        .fails_with(&["helm template"]);
    }

    world.write(
        "policy.yaml",
        "{apiVersion: networking.k8s.io/v1, kind: NetworkPolicy, spec: {podSelector: {}},\n \
         metadata: {name: deny, namespace: db}}",
    );
    let lab = sh(
        "cat shop.yaml | marline lab --nodes 1 -f - -f <(cat policy.yaml) --skip-unserved \
                  -- kubectl get services,networkpolicies -A -o name",
    )
    .finished();
    assert_eq!(lab.code, 0, "{lab:?}");
    assert_has(&lab.stdout, &["service/shop-web", "/deny"]);
    assert!(!lab.stdout.contains("skipped"));
    assert_has(
        &lab.stderr,
        &[
            "skipped Deployment.apps shop-web (standard input, line",
            "skipped ServiceAccount",
        ],
    );
}

fn nothing_to_apply_is_an_error(world: &World) {
    let host = world.host("n1", 11);
    world.write("empty.yaml", "");
    world.write(
        "chart/templates/service.yaml",
        include_str!("../../../../examples/staging.yaml"),
    );
    world.write(
        "job.yaml",
        "{apiVersion: batch/v1, kind: Job, metadata: {name: a}}",
    );
    for flags in ["-f empty.yaml", "-f chart", "-f job.yaml --skip-unserved"] {
        for line in [
            format!("marline lab --nodes 1 {flags} -- true"),
            format!("timeout 20 marline up --api-only --cluster-network priv0 {flags}"),
        ] {
            world.shell(&host, &line).fails_with(&["nothing to apply"]);
        }
    }
    assert!(!world.path("n1").exists());

    let lab = "mkdir drop-in; marline lab --nodes 1 -f drop-in -- true";
    world.shell(&host, lab).fails_with(&["nothing to apply"]);
    let up = "exec marline up --api-only --cluster-network priv0 -f drop-in";
    let _up = world.start("up", world.shell(&host, up));
    marline_testbed::eventually(true, || world.path("n1/kubeconfig").exists());
}
