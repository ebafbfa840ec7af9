//! The documents from which clients learn what is served.

use std::collections::BTreeSet;

use serde_json::{Map, Value, json};

use crate::kind::{Kind, Kinds};
use crate::resource::{Resource, UNSERVED};

const VERBS: [&str; 8] = [
    "create",
    "delete",
    "deletecollection",
    "get",
    "list",
    "patch",
    "update",
    "watch",
];

fn resources(kinds: Kinds) -> impl Iterator<Item = Resource> {
    kinds
        .iter()
        .map(Kind::resource)
        .chain(UNSERVED.iter().copied())
}

fn root_of(resource: &Resource) -> String {
    format!(
        "{}/{}",
        if resource.group().is_empty() {
            "api"
        } else {
            "apis"
        },
        resource.api_version
    )
}

pub fn document(kinds: Kinds, path: &str) -> Option<Value> {
    match path.strip_prefix('/')? {
        "version" => Some(json!({
            "major": "1",
            "minor": "34",
            "gitVersion": concat!("v1.34.0+marline.", env!("CARGO_PKG_VERSION")),
            "gitCommit": "",
            "gitTreeState": "",
            "buildDate": "",
            "goVersion": "",
            "compiler": "rustc",
            "platform": format!("linux/{}", std::env::consts::ARCH),
        })),
        "api" => Some(
            json!({"kind": "APIVersions", "versions": ["v1"], "serverAddressByClientCIDRs": []}),
        ),
        "apis" => {
            let names: BTreeSet<_> = resources(kinds).map(|resource| resource.group()).collect();
            let groups: Vec<_> = names
                .into_iter()
                .filter_map(|name| group(kinds, name))
                .collect();
            Some(json!({
                "kind": "APIGroupList",
                "apiVersion": "v1",
                "groups": groups,
            }))
        }
        "openapi/v3" => {
            let entry = |root: String| {
                (
                    root.clone(),
                    json!({"serverRelativeURL": format!("/openapi/v3/{root}")}),
                )
            };
            let paths: Map<_, _> = resources(kinds)
                .map(|resource| entry(root_of(&resource)))
                .collect();
            Some(json!({"paths": paths}))
        }
        path if path.matches('/').count() > 4 => None,
        path => match path.strip_prefix("openapi/v3/") {
            Some(root) => openapi(kinds, root),
            None => {
                resource_list(kinds, path).or_else(|| group(kinds, path.strip_prefix("apis/")?))
            }
        },
    }
}

fn group(kinds: Kinds, name: &str) -> Option<Value> {
    let resource =
        resources(kinds).find(|resource| !name.is_empty() && resource.group() == name)?;
    let version = json!({"groupVersion": resource.api_version, "version": resource.version()});
    Some(json!({
        "kind": "APIGroup",
        "apiVersion": "v1",
        "name": name,
        "versions": [version],
        "preferredVersion": version,
    }))
}

fn resource_list(kinds: Kinds, root: &str) -> Option<Value> {
    let mut entries = Vec::new();
    let mut api_version = None;
    for resource in resources(kinds).filter(|resource| root_of(resource) == root) {
        api_version = Some(resource.api_version);
        let kind = kinds.named(resource.kind);
        let entry = |name: String, singular: String, verbs: &[&str]| {
            json!({
                "name": name,
                "singularName": singular,
                "namespaced": resource.namespaced,
                "kind": resource.kind,
                "verbs": verbs,
            })
        };
        let mut main = entry(
            resource.plural.to_owned(),
            resource.kind.to_lowercase(),
            if kind.is_some() { &VERBS } else { &[] },
        );
        main["shortNames"] = resource.short_names.into();
        let categories = kind.map_or(&[][..], Kind::categories);
        if !categories.is_empty() {
            main["categories"] = categories.into();
        }
        entries.push(main);
        if kind.is_some_and(Kind::has_status) {
            entries.push(entry(
                format!("{}/status", resource.plural),
                String::new(),
                &["get", "patch", "update"],
            ));
        }
    }
    Some(json!({
        "kind": "APIResourceList",
        "apiVersion": "v1",
        "groupVersion": api_version?,
        "resources": entries,
    }))
}

/// Says no more than that the server validates fields itself, which is all that kubectl needs.
fn openapi(kinds: Kinds, root: &str) -> Option<Value> {
    let path = |resource: Resource| {
        let operation = json!({
            "patch": {
                "x-kubernetes-group-version-kind": {
                    "group": resource.group(),
                    "version": resource.version(),
                    "kind": resource.kind,
                },
                "parameters": [{
                    "name": "fieldValidation",
                    "in": "query",
                    "schema": {"type": "string"},
                }],
                "responses": {"200": {"description": "OK"}},
            },
        });
        (format!("/{root}/{}/{{name}}", resource.plural), operation)
    };
    let paths: Map<_, _> = resources(kinds)
        .filter(|resource| root_of(resource) == root)
        .map(path)
        .collect();
    (!paths.is_empty()).then(|| {
        json!({
            "openapi": "3.0.0",
            "info": {"title": "marline", "version": "v1.34.0"},
            "paths": paths,
            "components": {"schemas": {}},
        })
    })
}
