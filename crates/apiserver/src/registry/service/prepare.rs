//! The steps before validation. They come in kube-apiserver's order, since that decides which of
//! several errors a client is told about.

use serde_json::Value;

use super::{Context, addresses, defaults, families, node_ports, validation};
use crate::kind::Kind;
use crate::schema::Zeroed;
use crate::status::StatusError;

/// Returns warnings for the client.
pub fn prepare(
    context: &Context,
    service: &mut Value,
    old: Option<&Value>,
) -> Result<Vec<String>, StatusError> {
    let name = service["metadata"]["name"].text().to_owned();
    let (spec, old_spec) = (&mut service["spec"], old.map(|old| &old["spec"]));
    defaults::fill(spec);
    if let Some(old) = old_spec {
        defaults::keep_assigned(spec, old);
    }
    defaults::align_cluster_ips(spec, old_spec);
    families::resolve(context.settings, spec, old_spec)
        .map_err(|errors| errors.into_status_error(Kind::Service, &name))?;
    addresses::assign(context, &name, spec, old_spec)?;
    node_ports::assign(context, &name, spec, old_spec)?;
    if let Some(old) = old_spec {
        defaults::drop_with_type(spec, old);
    }
    let warnings = validation::warnings(spec);
    defaults::fill_status(service);
    Ok(warnings)
}
