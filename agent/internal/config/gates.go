package config

import (
	"fmt"
	"maps"
	"slices"
	"strings"
)

// honouredGates are those whose value Deckhand reads. Any other behaves as at
// its default.
const honouredGates = `
	AllowDNSOnlyNodeCSR ContainerCheckpoint KubeletFineGrainedAuthz KubeletPSI PodLogsQuerySplitStreams
	KubeletCrashLoopBackOffMax RotateKubeletServerCertificate ReduceDefaultCrashLoopBackOffDecay
	DisableCPUQuotaWithExclusiveCPUs InPlacePodVerticalScaling MemoryQoS QOSReserved ResourceHealthStatus
	GracefulNodeShutdown GracefulNodeShutdownBasedOnPodPriority KubeletInUserNamespace
	CustomCPUCFSQuotaPeriod`

// refusedGates tighten security when on, and are not implemented.
const refusedGates = `KubeletEnsureSecretPulledImages`

func listed(list, gate string) bool { return slices.Contains(strings.Fields(list), gate) }

func knownGate(name string) bool {
	return listed("AllAlpha AllBeta"+alphaGates+betaGatesOff+betaGatesOn+settledGatesOn+settledGatesOff, name)
}

// resolveGates returns the gates that are on, given those that were set.
func resolveGates(set map[string]bool) map[string]bool {
	on := map[string]bool{}
	for _, stage := range []struct {
		gates, all string
		on         bool
	}{{alphaGates, "AllAlpha", false}, {betaGatesOff, "AllBeta", false}, {betaGatesOn, "AllBeta", true}, {settledGatesOn, "", true}, {settledGatesOff, "", false}} {
		for gate := range strings.FieldsSeq(stage.gates) {
			value, given := set[gate]
			if !given {
				value, given = set[stage.all]
			}
			if value || !given && stage.on {
				on[gate] = true
			}
		}
	}
	return on
}

func (c *Config) unsupportedGates() ([]string, error) {
	for gate := range strings.FieldsSeq(refusedGates) {
		if c.gates[gate] {
			return nil, c.fault("featureGates", fmt.Errorf("%s is not supported, and is unsafe to ignore; set it to false", gate))
		}
	}
	defaults := resolveGates(nil)
	var names []string
	for _, gate := range slices.Sorted(maps.Keys(c.FeatureGates)) {
		if value := c.FeatureGates[gate]; (value != defaults[gate] || gate == "AllBeta") && !listed(honouredGates, gate) {
			names = append(names, fmt.Sprintf("featureGates.%s=%t", gate, value))
		}
	}
	return names, nil
}
