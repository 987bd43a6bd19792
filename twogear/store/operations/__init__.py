"""What keeps an installation running: its workers, schedules, announcements and backlog."""
