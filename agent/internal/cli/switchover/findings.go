package switchover

import (
	"fmt"

	"deckhand/agent/internal/cli/doctor"
)

// findings are what the operator is told before a switch.
type findings []doctor.Finding

func (f *findings) note(severity doctor.Severity, check, remedy, format string, args ...any) {
	*f = append(*f, doctor.Finding{Check: check, Severity: severity, Detail: fmt.Sprintf(format, args...), Remedy: remedy})
}
