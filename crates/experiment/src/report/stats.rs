//! Confidence intervals and rank correlation.

use distrs::StudentsT;
use serde::Serialize;

fn mean(values: &[f64]) -> f64 {
    values.iter().sum::<f64>() / values.len() as f64
}

/// Of a sample.
fn covariance(a: &[f64], b: &[f64]) -> f64 {
    let (mean_a, mean_b) = (mean(a), mean(b));
    a.iter().zip(b).map(|(a, b)| (a - mean_a) * (b - mean_b)).sum::<f64>() / (a.len() as f64 - 1.0)
}

/// Equal values share the mean of their ranks.
fn ranks(values: &[f64]) -> Vec<f64> {
    let count = |holds: &dyn Fn(f64) -> bool| values.iter().filter(|it| holds(**it)).count() as f64;
    values.iter().map(|&own| (count(&|it| it < own) + count(&|it| it <= own) + 1.0) / 2.0).collect()
}

/// A mean over rounds.
#[derive(Clone, Copy, Debug, PartialEq, Serialize)]
pub struct Interval {
    pub mean: f64,
    /// Half the width of its 95% confidence interval, by Student's t. `None` for one round.
    pub ci95: Option<f64>,
}

impl Interval {
    pub fn of(values: impl IntoIterator<Item = f64>) -> Option<Self> {
        let values: Vec<f64> = values.into_iter().filter(|value| value.is_finite()).collect();
        let count = values.len() as f64;
        let t = (count > 1.0).then(|| StudentsT::ppf(0.975, count - 1.0));
        let ci95 = t.map(|t| t * (covariance(&values, &values) / count).sqrt());
        (count > 0.0).then(|| Self { mean: mean(&values), ci95 })
    }

    pub fn top(self) -> f64 {
        self.mean + self.ci95.unwrap_or(0.0)
    }

    pub fn bottom(self) -> f64 {
        self.mean - self.ci95.unwrap_or(0.0)
    }
}

impl std::fmt::Display for Interval {
    fn fmt(&self, out: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        let places = (2.0 - self.mean.abs().max(1e-6).log10().floor()).max(0.0) as usize;
        let places = if (0.1..1.0).contains(&self.mean) || self.mean == 0.0 { 2 } else { places };
        write!(out, "{:.places$}", self.mean)?;
        self.ci95.map_or(Ok(()), |half| write!(out, " ±{half:.places$}"))
    }
}

/// Spearman's. `None` for fewer than three pairs, or if either side is constant.
pub fn rank_correlation(pairs: &[(f64, f64)]) -> Option<f64> {
    let (a, b): (Vec<f64>, Vec<f64>) = pairs.iter().copied().unzip();
    let (a, b) = (ranks(&a), ranks(&b));
    let correlation = covariance(&a, &b) / (covariance(&a, &a) * covariance(&b, &b)).sqrt();
    (pairs.len() > 2 && correlation.is_finite()).then_some(correlation)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_interval_uses_students_t() {
        // With two degrees of freedom t is 4.303, and the standard error here is 1 / sqrt(3).
        assert_eq!(Interval::of([9.0, 10.0, 11.0]).unwrap().to_string(), "10.0 ±2.5");
        assert_eq!(Interval::of([0.5]), Some(Interval { mean: 0.5, ci95: None }));
        assert_eq!(Interval::of([f64::NAN]), None);
    }

    #[test]
    fn ranks_alone_decide_the_correlation() {
        let of =
            |b: [f64; 4]| rank_correlation(&[(1.0, b[0]), (2.0, b[1]), (3.0, b[2]), (4.0, b[3])]);
        assert!((of([1.0, 10.0, 11.0, 900.0]).unwrap() - 1.0).abs() < 1e-9);
        assert!((of([1.0, 3.0, 2.0, 4.0]).unwrap() - 0.8).abs() < 1e-9);
        assert_eq!(of([2.0; 4]), None);
    }
}
