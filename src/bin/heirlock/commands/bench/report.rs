//! A run's figures, as JSON or for people.

use serde_json::json;

use crate::load::{Failover, Failovers, Plan, Scenario, Spread, Totals};

const QUANTILES: [f64; 4] = [0.5, 0.99, 0.999, 1.0];

pub fn json(plan: &Plan, totals: &Totals) -> String {
    let [p50, p99, p999, max] = QUANTILES.map(|it| totals.latencies.microseconds(it));
    let mut object = json!({
        "connections": plan.connections,
        "depth": plan.depth,
        "threads": plan.threads,
        "held": plan.held,
        "rate": plan.rate,
        "seconds": totals.elapsed.as_secs_f64(),
        "pairs": totals.pairs,
        "pairs_per_sec": totals.pairs_per_second(),
        "unsent": totals.unsent,
        "p50_us": p50,
        "p99_us": p99,
        "p999_us": p999,
        "max_us": max,
        "errors": totals.errors,
    });
    if let Scenario::Failover(Failover { orphans, .. }) = plan.scenario {
        let Failovers { notice, first_grant, last_grant, calm, recovering } = &totals.failovers;
        object["failover"] = json!({
            "orphans": orphans,
            "rounds": notice.0.len(),
            "notice_us": notice.microseconds(0.5),
            "first_grant_us": first_grant.microseconds(0.5),
            "last_grant_us": last_grant.microseconds(0.5),
            "calm_p99_us": calm.microseconds(0.99),
            "recovering_p99_us": recovering.microseconds(0.99),
        });
    }
    if let Scenario::Tpcc(warehouses) = plan.scenario {
        object["workload"] = json!("tpcc");
        object["warehouses"] = json!(warehouses);
    } else if let Spread::Ranges(_) = plan.spread {
        object["workload"] = json!("ranges");
    }
    object.to_string()
}

pub fn table(plan: &Plan, totals: &Totals) -> String {
    let [p50, p99, p999, max] = QUANTILES.map(|it| totals.latencies.microseconds(it));
    let Totals { pairs, elapsed, unsent, errors, .. } = totals;
    let unit = if let Scenario::Tpcc(_) = plan.scenario { "commits" } else { "pairs" };
    let mut lines = vec![
        format!("load      {}; {} other {} held", describe(plan), plan.held, things_held(plan)),
        format!("{unit:10}{} a second ({pairs} in {elapsed:.2?})", totals.pairs_per_second()),
        format!("latency   p50 {p50:.1} µs, p99 {p99:.1} µs, p99.9 {p999:.1} µs, max {max:.1} µs"),
    ];
    if let Some(rate) = plan.rate {
        lines.push(format!("schedule  {rate} a second; {unsent} were due and unsent at the end"));
    }
    if let Scenario::Failover(Failover { orphans, .. }) = plan.scenario {
        let Failovers { notice, first_grant, last_grant, calm, recovering } = &totals.failovers;
        let rounds = notice.0.len();
        let [notice, first, last] =
            [notice, first_grant, last_grant].map(|it| it.microseconds(0.5) / 1e3);
        let [calm, recovering] = [calm, recovering].map(|it| it.microseconds(0.99));
        lines.extend([
            format!("failover  {rounds} of {orphans} locks; the backup was told after {notice:.2} ms"),
            format!("          and had the first {first:.2} ms later, the last {last:.2} ms later (medians)"),
            format!("          p99 of the pairs: {recovering:.1} µs meanwhile, {calm:.1} µs before"),
        ]);
    }
    lines.push(format!("errors    {errors}"));
    lines.join("\n")
}

pub fn things_held(plan: &Plan) -> &'static str {
    if let Spread::Ranges(_) = plan.spread { "ranges" } else { "locks" }
}

fn describe(plan: &Plan) -> String {
    let Plan { connections, depth, .. } = plan;
    if let Scenario::Tpcc(warehouses) = plan.scenario {
        return format!("{connections} connections, TPC-C's locks on {warehouses} warehouses");
    }
    let ids = match plan.spread {
        _ if plan.scenario == Scenario::Handoff => return "hand-offs of one lock".into(),
        Spread::Fresh => "fresh ids".into(),
        Spread::Ranges(_) => "ranges of one lock".into(),
        Spread::Uniform(keys) => format!("{keys} keys"),
        Spread::Zipf(keys, exponent) => format!("{keys} keys at Zipf {exponent}"),
    };
    format!(
        "{connections} connections × {depth} in flight, {ids}, {:.0} % shared",
        100.0 * plan.shared
    )
}
