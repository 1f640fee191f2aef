//! Order statistics.

/// The value that the fraction `q` of the values do not exceed, rounding down.
pub(crate) fn quantile(values: impl IntoIterator<Item = f64>, q: f64) -> Option<f64> {
    let mut values: Vec<f64> = values.into_iter().collect();
    let index = (values.len().checked_sub(1)? as f64 * q) as usize;
    Some(*values.select_nth_unstable_by(index, f64::total_cmp).1)
}

pub(crate) fn median(values: impl IntoIterator<Item = f64>) -> Option<f64> {
    quantile(values, 0.5)
}

pub(crate) fn max(values: impl IntoIterator<Item = f64>) -> Option<f64> {
    values.into_iter().reduce(f64::max)
}

pub(crate) fn min(values: impl IntoIterator<Item = f64>) -> Option<f64> {
    values.into_iter().reduce(f64::min)
}

/// The item with the least key.
pub(crate) fn least<T>(items: impl IntoIterator<Item = T>, key: impl Fn(&T) -> f64) -> Option<T> {
    items.into_iter().min_by(|a, b| key(a).total_cmp(&key(b)))
}

/// The item, if there is just one.
pub(crate) fn sole<T>(items: impl IntoIterator<Item = T>) -> Option<T> {
    let mut items = items.into_iter();
    items.next().filter(|_| items.next().is_none())
}
