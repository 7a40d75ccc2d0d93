package cri

import (
	"math"
	"testing"

	api "k8s.io/cri-api/pkg/apis/runtime/v1"
)

func TestOnlyAUserThatTheAPIServerAcceptsIsReported(t *testing.T) {
	for user, reported := range map[*api.LinuxContainerUser]bool{
		nil:                          false,
		{}:                           true,
		{Uid: math.MaxInt32, Gid: 1}: true,
		{Uid: math.MaxInt32 + 1}:     false,
		{Gid: -2}:                    false,
		{SupplementalGroups: []int64{1, math.MaxUint32 - 1}}: false,
	} {
		if got := userFrom(user); (got != nil) != reported {
			t.Errorf("%v: got %v", user, got)
		}
	}
}
