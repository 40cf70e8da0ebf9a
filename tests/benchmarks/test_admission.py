from benchmarks import admission


def test_each_tier_gets_most_of_the_optimums_hits_on_a_repeated_scan():
    workload = dict(admission.generated_workloads(blocks=100, seed=0))["one order over 2x"]
    assert min(admission.tier_shares(workload).values()) >= admission.LEAST_EACH


def test_the_policy_meets_its_targets_on_the_generated_traces():
    shares = [
        admission.simulated_shares(workload)["simulated"]
        for _, workload in admission.generated_workloads(blocks=200, seed=1)
    ]
    assert min(shares) >= admission.LEAST_EACH
    assert sum(shares) / len(shares) >= admission.LEAST_MEAN
