//! What the commands print under `--json`.

use serde_json::Value;

/// Whether `value` equals `pattern`, but for object fields that the pattern leaves out.
pub fn fits(value: &Value, pattern: &Value) -> bool {
    match (value, pattern) {
        (Value::Object(fields), Value::Object(wanted)) => {
            wanted.iter().all(|(name, it)| fields.get(name).is_some_and(|field| fits(field, it)))
        }
        (Value::Array(items), Value::Array(wanted)) => {
            items.len() == wanted.len() && items.iter().zip(wanted).all(|(item, it)| fits(item, it))
        }
        _ => value == pattern,
    }
}

#[track_caller]
pub fn assert_fits(value: &Value, pattern: Value) {
    assert!(fits(value, &pattern), "expected {pattern}\n     got {value}");
}

#[track_caller]
pub fn token(grant: &Value) -> u64 {
    grant["token"].as_str().and_then(|text| text.parse().ok()).expect("a token, as a string")
}

#[track_caller]
pub(crate) fn parse(line: &str) -> Value {
    serde_json::from_str(line).unwrap_or_else(|_| panic!("not JSON: {line:?}"))
}
