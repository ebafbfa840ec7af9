//! Access to JSON values with Go's rules for absent fields.

use serde_json::Value;

/// Reads a conforming value, in which an absent field stands for its zero value.
pub trait Zeroed {
    fn text(&self) -> &str;
    fn int(&self) -> i64;
    fn items(&self) -> &[Value];
    fn pairs(&self) -> impl Iterator<Item = (&str, &str)>;
    fn items_mut(&mut self, field: &str) -> &mut [Value];
    fn unset(&mut self, field: &str) -> Option<Value>;
    /// Sets `field`, or removes it if `value` is null.
    fn set(&mut self, field: &str, value: Value);
    fn default_to(&mut self, field: &str, value: impl Into<Value>);
}

impl Zeroed for Value {
    fn text(&self) -> &str {
        self.as_str().unwrap_or_default()
    }

    fn int(&self) -> i64 {
        self.as_i64().unwrap_or_default()
    }

    fn items(&self) -> &[Value] {
        self.as_array().map_or(&[], Vec::as_slice)
    }

    fn pairs(&self) -> impl Iterator<Item = (&str, &str)> {
        self.as_object()
            .into_iter()
            .flatten()
            .map(|(key, value)| (key.as_str(), value.text()))
    }

    fn items_mut(&mut self, field: &str) -> &mut [Value] {
        self.get_mut(field)
            .and_then(Value::as_array_mut)
            .map_or(&mut [], Vec::as_mut_slice)
    }

    fn unset(&mut self, field: &str) -> Option<Value> {
        self.as_object_mut()?.remove(field)
    }

    fn set(&mut self, field: &str, value: Value) {
        if value.is_null() {
            self.unset(field);
        } else {
            self[field] = value;
        }
    }

    fn default_to(&mut self, field: &str, value: impl Into<Value>) {
        if self[field].is_null() {
            self[field] = value.into();
        }
    }
}
