//! Unquoted scalars, by the YAML 1.1 rules of kubectl's parser: `yes` is true, and `0644` is octal.

use serde_json::Value;

use super::error::ParseError;

pub fn resolve(text: &str) -> Result<Value, ParseError> {
    Ok(match text {
        "" | "~" | "null" | "Null" | "NULL" => Value::Null,
        "y" | "Y" | "yes" | "Yes" | "YES" | "on" | "On" | "ON" | "true" | "True" | "TRUE" => true.into(),
        "n" | "N" | "no" | "No" | "NO" | "off" | "Off" | "OFF" | "false" | "False" | "FALSE" => false.into(),
        ".nan" | ".NaN" | ".NAN" => return Err(ParseError::NotFinite),
        _ if matches!(text.strip_prefix(['+', '-']).unwrap_or(text), ".inf" | ".Inf" | ".INF") => {
            return Err(ParseError::NotFinite);
        }
        _ => number(text).unwrap_or_else(|| text.into()),
    })
}

fn number(text: &str) -> Option<Value> {
    if !text.starts_with(|first: char| first.is_ascii_digit() || "+-.".contains(first)) {
        return None;
    }
    let plain = if text.starts_with('.') { text.to_owned() } else { text.replace('_', "") };
    let (negative, unsigned) = (plain.starts_with('-'), plain.strip_prefix(['+', '-']).unwrap_or(&plain));
    let (radix, digits) = match unsigned.get(..2) {
        Some("0x" | "0X") => (16, &unsigned[2..]),
        Some("0o" | "0O") => (8, &unsigned[2..]),
        Some("0b" | "0B") => (2, &unsigned[2..]),
        _ => (if unsigned.starts_with('0') { 8 } else { 10 }, unsigned),
    };
    if let Some(whole) = u64::from_str_radix(digits, radix).ok().filter(|_| !digits.starts_with('+'))
        && let Ok(signed) = i64::try_from(if negative { -i128::from(whole) } else { i128::from(whole) })
    {
        return Some(signed.into());
    }
    // Rust would also read "inf" and "nan" here.
    let is_decimal = unsigned.bytes().all(|byte| byte.is_ascii_digit() || b".eE+-".contains(&byte));
    let real = plain.parse::<f64>().ok().filter(|real| is_decimal && real.is_finite())?;
    Some(whole_if_possible(real))
}

/// On its way to the server, kubectl turns 1.0 into 1.
pub fn whole_if_possible(real: f64) -> Value {
    if real.fract() == 0.0 && real.abs() < 9e18 { (real as i64).into() } else { real.into() }
}
