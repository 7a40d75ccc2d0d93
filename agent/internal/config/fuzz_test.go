package config

import (
	"strings"
	"testing"
)

func FuzzAFileIsRefusedOrComplete(f *testing.F) {
	for _, seed := range []string{"", "maxPods: 3\r\n", "evictionHard: {memory.available: 5%}", "logging: null", "featureGates: {AllBeta: false}", "a: &a [*a]", "oomScoreAdj: null"} {
		f.Add(seed, "port: 1")
	}
	f.Fuzz(func(t *testing.T, file, dropIn string) {
		if strings.Contains(file+dropIn, "/") {
			t.Skip("it could name a file of this machine")
		}
		c, _, err := resolve(t, "--config=c.yaml --config-dir=d", "c.yaml", header+file, "d/1.conf", header+dropIn)
		if err == nil && (c.OOMScoreAdj == nil || c.CgroupsPerQOS == nil || *c.ImageGCLowThresholdPercent >= *c.ImageGCHighThresholdPercent) {
			t.Errorf("accepted %+v", c)
		}
	})
}
