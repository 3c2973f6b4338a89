"""Looking at the data and the budget, to choose the route, the student and its input."""
