package podstate

import (
	"math"
	"testing"
	"time"

	v1 "k8s.io/api/core/v1"
)

func TestContainerHashIsTheKubelets(t *testing.T) {
	// As kubelet 1.34.3 stamped it. Only the image and the name count.
	c := &v1.Container{Name: "c", Image: "lab.test/busybox:1", Command: []string{"anything"}}
	if got := ContainerHash(c); got != "2bbc5b86" {
		t.Errorf("ContainerHash = %s, want 2bbc5b86", got)
	}
}

func TestHugeGracePeriodDoesNotOverflow(t *testing.T) {
	if got := Seconds(math.MaxInt64); got < 50*365*24*time.Hour {
		t.Errorf("Seconds(MaxInt64) = %s", got)
	}
}
